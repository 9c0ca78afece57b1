"""Runs `python -m vidjax SUBCOMMAND`, which is equivalent to `vidjax SUBCOMMAND`."""

import sys

from vidjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
