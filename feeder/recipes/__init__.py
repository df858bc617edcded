"""The built-in recipes, and the functions for what only one trainer needs."""
