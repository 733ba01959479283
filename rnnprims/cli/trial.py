"""Runs a problem on random data through the primitives, times it and checks it."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cli.accuracy import Deviation, gradient_error, output_error
from rnnprims.cli.speed import Speed, forward_operations, measure_speed
from rnnprims.cli.trial_data import trial_inputs, trial_weights
from rnnprims.primitive.base import Primitive
from rnnprims.primitive.descriptor import PrimitiveDesc, reorder


class Outcome(NamedTuple):
    speed: Speed
    deviations: list[Deviation]  # of the outputs, and then of any gradients
    problem: str = ""  # with all its sizes

    @property
    def passes(self) -> bool:
        return all(deviation.passes for deviation in self.deviations)


def run_trial(pd: PrimitiveDesc, seconds: float, pads_x: bool, accumulates: bool) -> Outcome:
    """Prints the plan, the errors and the speed."""
    print(pd, flush=True)
    desc, is_backward = pd.desc, pd.prop_kind == "backward"
    generator = np.random.default_rng(0)
    inputs, weights = trial_inputs(desc, generator), trial_weights(desc, pd.prop_kind)
    if pads_x:
        inputs["x"] = np.pad(inputs["x"], [(0, 0), (0, 0), (0, 1)])[..., :-1]
    packed = reorder(weights, pd.weights_layout)
    operations = forward_operations(desc, desc.steps * desc.batch)

    forward = PrimitiveDesc(desc, "forward_training") if is_backward else pd
    timed = functools.partial(Primitive(forward), packed, **inputs)
    result = timed()
    if is_backward:
        dy = generator.standard_normal(result.y.shape).astype(desc.dtype)
        timed = functools.partial(Primitive(pd), packed, inputs["x"], result, dy)
        if accumulates:
            zeros = [{key: np.zeros_like(w) for key, w in cell.items()} for cell in timed().weights]
            timed = functools.partial(timed, accumulate=True, out=zeros)
        gradients: Any = timed()
        gradients.weights = copy.deepcopy(gradients.weights)  # later calls may add to them
        operations *= 2  # each GEMM has one for the data and one for the weights
    # Time first: the reference wakes BLAS threads, which then spin for a while.
    speed = measure_speed(timed, operations, seconds)

    arguments = inputs | {"weights": weights}
    deviations = [output_error(desc, arguments, result)]
    if is_backward:
        deviations.append(gradient_error(desc, arguments, dy, gradients, generator))
    for what, error, limit in deviations:
        print(f"error    {error:.1e} in the {what}, against float64 (limit {limit:.0e})")
    print(f"speed    {speed}")
    return Outcome(speed, deviations, pd.conf.problem)
