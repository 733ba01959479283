"""The order of a ragged call's rows, as the host makes it for a GPU."""

import pytest

from rnnprims.hosts import device_rows


def test_a_name_that_a_row_order_lacks_is_refused():
    with pytest.raises(AttributeError, match="weights"):
        device_rows._CRowOrder(lengths=8, weights=16)
