"""Runs the steps in docs/trainers in those trainers' own code. See docs/trainers/checks.md."""
