"""What a `LinearAttention` node means: ONNX's, or ONNX Runtime's own, which groups heads in more
ways. Its inputs are (N, T, heads * width), and its state (N, heads, K, V)."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import AttributeProto

from rnnprims.cells.state_space import program_named
from rnnprims.conf.matrix import MatrixPass, MatrixSizes
from rnnprims.engine import MatrixEntry
from rnnprims.onnx.graph import Node
from rnnprims.onnx.recurrent import attributes_of, floats
from rnnprims.primitive.engines import engine_named
from rnnprims.runtime import options
from rnnprims.runtime.parallelism import get_num_threads

OPERATOR = "LinearAttention"
NAMES = OPERATOR, f"com.microsoft.{OPERATOR}"
INPUTS = "query", "key", "value", "past_state", "decay", "beta"
_RULES = "linear", "gated", "delta", "gated_delta"
_MOST_QUERIES = 64  # for each head of the state. Each has code of its own
_INTEGERS = "q_num_heads", "kv_num_heads", "v_num_heads", "chunk_size", "state_window"
_ATTRIBUTES = dict.fromkeys(_INTEGERS, AttributeProto.INT) | {
    "scale": AttributeProto.FLOAT,
    "update_rule": AttributeProto.STRING,
}


@functools.cache
def _plan(queries: int, decay: str, has_beta: bool, single: str) -> MatrixPass:
    """Its arrays are the state, each query of a head, the key, the value, the decay and beta; and
    then each output and the last state."""
    ports = ["state=n gh i u", *(f"query{index}=n t g i" for index in range(queries))]
    ports += "key=n t g h i", "value=n t gh u", *[f"decay={decay}"] * bool(decay)
    ports += ["beta=n t gh"] * has_beta
    program = program_named(", ".join(["linear", "n t gh u", *ports]))
    return MatrixPass(program, ["float32"] * len(ports), single=single)


@functools.cache
def _entry(plan: MatrixPass) -> MatrixEntry:
    return engine_named("cpu").bind_matrix(plan, np.empty(0))


class AttentionNode:
    """Its checked attributes.

    Attributes:
        heads: those of the query, the key and the state. The key's are 0 if each run decides.
        scale: 0 stands for 1 / sqrt(K).
        plans: for a decay for each head, and for each element of K; and the same for one step.
    """

    def __init__(self, node: Node) -> None:
        given, is_standard = (
            attributes_of(node.proto, _ATTRIBUTES),
            node.proto.domain != "com.microsoft",
        )
        rule = options.choice("update_rule", given.get("update_rule", "gated_delta"), _RULES)
        queries, keys = (options.integer(n, given.get(n), 1) for n in _INTEGERS[:2])
        heads = options.integer("v_num_heads", given.get("v_num_heads", 0), 0) or keys
        options.integer("state_window", given.get("state_window", 0), 0, 0)
        options.integer("q_num_heads", queries, 1, _MOST_QUERIES * heads)
        if queries % keys and (is_standard or keys % queries):
            raise ValueError(f"q_num_heads: expected a multiple of {keys}, found {queries}")
        if given.get("v_num_heads") and (queries != keys or heads % keys):
            raise ValueError(
                f"v_num_heads: expected a multiple of q_num_heads = kv_num_heads, found {heads}"
            )
        if len(node.inputs) > len(INPUTS) or len(node.proto.output) > 3:
            raise ValueError(f"expected at most {len(INPUTS)} inputs and 3 outputs")
        self.inputs = {
            name: value for name, value in zip(INPUTS, node.inputs, strict=False) if value
        }
        wanted = dict.fromkeys(INPUTS[:3], True) | {
            "decay": "gated" in rule,
            "beta": "delta" in rule,
        }
        for name, is_wanted in wanted.items():
            if is_wanted != (name in self.inputs):
                raise ValueError(f"{name}: expected {'an' if is_wanted else 'no'} input for {rule}")
        self.heads, self.scale = (queries, keys * is_standard, heads), given.get("scale", 0.0)
        self.gives_all_states = any(node.proto.output[2:])
        decays = ("n t gh", "n t gh i") if wanted["decay"] else ("", "")
        count, has_beta = max(queries // heads, 1), wanted["beta"]
        self.plans = [_plan(count, each, has_beta, axes) for axes in ("", "t") for each in decays]

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> MatrixSizes:
        """Of a run whose inputs have these shapes. It raises if they are wrong."""
        queries, keys, heads = self.heads
        for name, count in ("query", queries), ("value", heads):
            if len(shape := shapes[name]) != 3 or not shape[2] or shape[2] % count:
                raise ValueError(f"{name}: expected shape (N, T, {count} * width), found {shape}")
        (batch, steps, width), units = shapes["query"], shapes["value"][2] // heads
        inner, groups = width // queries, min(queries, heads)
        counts = [keys] if keys else [n for n in range(heads, 0, -1) if heads % n == 0]
        widths = {
            "key": [count * inner for count in counts], "value": [heads * units],
            "decay": [heads, heads * inner], "beta": [heads, 1],
        }  # fmt: skip
        wanted = {name: [(batch, steps, n) for n in each] for name, each in widths.items()}
        for name, each in (wanted | {"past_state": [(batch, heads, inner, units)]}).items():
            if shapes.get(name, each[0]) not in each:
                texts = " or ".join(map(str, dict.fromkeys(each)))
                raise ValueError(f"{name}: expected shape {texts}, found {shapes[name]}")
        return MatrixSizes(steps, batch, groups, heads // groups, inner, units)

    def is_declared_narrow(self) -> bool:
        types = [value.declared for value in self.inputs.values() if value.declared]
        return not {each.tensor_type.elem_type for each in types} <= {0, onnx.TensorProto.FLOAT}

    def apply(self, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs of ONNX's node."""
        sizes = self.sizes({name: array.shape for name, array in tensors.items()})
        (steps, batch, groups, _, inner, units), (queries, _, heads) = sizes, self.heads
        if (dtype := tensors["query"].dtype) == np.float64:
            raise ValueError("query: expected float32, float16 or bfloat16, found float64")
        given = {n: np.require(floats(n, a, a.shape), np.float32, "A") for n, a in tensors.items()}
        query = given["query"].reshape(batch, steps, groups, queries // groups, inner)
        key = given["key"].reshape(batch, steps, groups, 1, inner)
        inputs = [*np.moveaxis(query, 3, 0), np.broadcast_to(key, sizes.shape("n t g h i"))]
        inputs.append(given["value"].reshape(sizes.shape("n t gh u")))
        by_element = "decay" in given and given["decay"].shape[2] != heads
        if "decay" in given:
            inputs.append(given["decay"].reshape(batch, steps, heads, *[inner] * by_element))
        if "beta" in given:
            inputs.append(np.broadcast_to(given["beta"], (batch, steps, heads)))
        y = np.empty((batch, steps, heads, queries // groups, units), np.float32)
        state = np.array(given.get("past_state", np.zeros(sizes.shape("n gh i u"), np.float32)))
        every = np.empty((batch, steps * self.gives_all_states, *state.shape[1:]), np.float32)
        count, entry = 1 if self.gives_all_states else steps, _entry(self.plans[by_element])
        for start in range(0, steps, count) if y.size else ():
            now = [array[:, start : start + count] for array in (*inputs, *np.moveaxis(y, 3, 0))]
            scale = [self.scale or inner**-0.5]
            entry(sizes._replace(t=count), [state, *now, state], scale, False, get_num_threads())
            every[:, start : start + 1] = state[:, None]
        kept = tensors.get("past_state", tensors["query"]).dtype
        flat = y.reshape(batch, steps, max(queries, heads) * units).astype(dtype, copy=False)
        return [flat, state.astype(kept, copy=False), every.astype(kept, copy=False)]
