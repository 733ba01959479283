"""`python -m rnnprims`."""

import sys

from rnnprims.cli.command import main

if __name__ == "__main__":
    sys.exit(main())
