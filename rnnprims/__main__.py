"""`python -m rnnprims`."""

import sys

from rnnprims.cli.command import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main())
