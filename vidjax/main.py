"""Runs `python -m vidjax.main --config RECIPE`, which is equivalent to `vidjax train`."""

import sys

from vidjax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
