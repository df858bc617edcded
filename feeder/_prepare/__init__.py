"""Filling the store: what is to be made, the making of it, and the accounts."""
