"""Each small cell of a new width compiles a function, and the tests have thousands. So only one in
so many takes that path, which `cpu/test_small.py` holds to the other's bits."""

import os
import zlib

from rnnprims.conf import small

IS_SMALL = small.is_small


def thin_out():
    """For the rest of this process."""
    one_in = int(os.environ.get("RNNPRIMS_TEST_SMALL", "16"))

    def is_small(conf):
        number = zlib.crc32(f"{conf.weights_layout.program.listing} {conf.dic}".encode())
        return number % one_in == 0 and IS_SMALL(conf)

    small.is_small = is_small
