"""What the commands `init`, `check`, `show` and `bench` compute. All printing is in `_cli`."""
