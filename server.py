"""The daemon: `python server.py [config.toml] [--bind ADDRESS]`, the same as `feeder serve`."""

import sys

from feeder._cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
