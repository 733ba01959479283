"""The driver's limits pass right results and fail wrong ones."""

import re

import numpy as np
import pytest

from rnnprims.primitive.backward import Backward
from rnnprims.primitive.forward import Forward

SMALL = ("l2t5mb3sic20slc7", "--seconds", 0)
LIMITS = {"bfloat16": 1e-2, "float16": 1e-3, "int8": 3e-2, "int16": 1e-3}


def spoil(monkeypatch, kind, spoilt, fault):
    run = kind.__call__

    def wrong(*arguments, **keywords):
        result = run(*arguments, **keywords)
        spoilt(result)[0] += fault
        return result

    monkeypatch.setattr(kind, "__call__", wrong)


@pytest.mark.parametrize("fault", [1e-2, np.nan])
@pytest.mark.parametrize(
    ("kind", "spoilt", "what"),
    [
        (Forward, lambda result: result.y, "outputs"),
        (Forward, lambda result: result.state[1], "outputs"),
        (Backward, lambda gradients: gradients.x, "gradients"),
        (Backward, lambda gradients: gradients.weights[1]["iter"], "gradients"),
    ],
)
def test_a_wrong_result_gives_status_1(driver, monkeypatch, kind, spoilt, what, fault):
    spoil(monkeypatch, kind, spoilt, fault)
    status, _, (line,) = driver(*SMALL, "--prop", "backward")
    assert status == 1
    assert line.startswith(f"rnnprims: error: {what}: expected an error within")


@pytest.mark.parametrize("problem", [SMALL[0], "t3mb8sic4slc2000"])
@pytest.mark.parametrize(("dtype", "limit"), LIMITS.items())
def test_a_narrow_dtype_shows_its_rounding_and_has_a_limit_near_it(driver, problem, dtype, limit):
    status, output, errors = driver(problem, "--dtype", dtype, "--seconds", 0)
    assert (status, errors) == (0, [])
    assert f" f32_{dtype} " in output
    error, stated = map(float, re.search(r"^error +(\S+).*limit (\S+)\)", output, re.M).groups())
    assert limit / 100 < error < stated == limit


@pytest.mark.parametrize("spoilt", [lambda result: result.y, lambda result: result.state[1]])
@pytest.mark.parametrize(("dtype", "fault"), [*LIMITS.items(), ("int8", np.nan)])
def test_a_wrong_result_in_a_narrow_dtype_gives_status_1(driver, monkeypatch, spoilt, dtype, fault):
    spoil(monkeypatch, Forward, spoilt, fault)
    assert driver(*SMALL, "--dtype", dtype)[0] == 1


def test_the_limit_of_int16_grows_with_the_width(driver):
    status, output, _ = driver("sic2slc30000", "--dtype", "int16", "--seconds", 0)
    assert status == 0
    assert "(limit 3e-03)" in output


def test_the_kink_of_relu_is_no_error_but_a_wrong_gradient_is(driver, monkeypatch):
    relu = "--cell", "rnn", "--activation", "relu", "--prop", "backward"
    assert driver("l2t10mb32sic64", "--seconds", 0, *relu)[0] == 0
    spoil(monkeypatch, Backward, lambda gradients: gradients.weights[0]["iter"], 1e-2)
    assert driver(*SMALL, *relu)[0] == 1
