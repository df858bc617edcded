"""The entry point of `feeder` and `python -m feeder`."""

from feeder._cli import main

if __name__ == "__main__":
    main()
