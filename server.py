"""Starts the Feeder daemon, which builds batches for trainers. This is the same as `feeder serve`.

python server.py [config.toml] [--bind ADDRESS]
"""

import sys

from feeder._cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
