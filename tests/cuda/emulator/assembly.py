"""Runs the PTX that numba-cuda compiled, by translating it to Python.

The kernels' source, run as Python, has Python's integers and never meets the emitters. This runs
what a GPU would be given: its parameter list, its 32- and 64-bit arithmetic and its inline
assembly. It knows only the instructions that our kernels compile to, and raises on any other.
"""

import functools
import pickle
import re
import struct

import numpy as np

from rnnprims.cuda.codegen import compiler
from rnnprims.cuda.codegen.compiler import compile_kernel
from rnnprims.runtime import cache
from tests.cuda.emulator import tensor_cores
from tests.cuda.emulator.device import EmulatedDevice
from tests.cuda.emulator.launch import WARP, Launch, without_gc
from tests.cuda.emulator.memory import Fault


@functools.cache
@without_gc()
def compiled(kernel, architecture):
    """With its PTX and the assembler's log. The kernel cache shares it among pytest's workers."""
    key = repr(("with PTX", compiler._VERSIONS, architecture, kernel.key))
    build = functools.partial(compile_kernel, kernel, architecture)
    return pickle.loads(cache.fetch("cuda", kernel.name, key, lambda: pickle.dumps(build())))


_INTEGER = {
    "mov": "{0}", "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}",
    "mad": "{0} * {1} + {2}", "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
    "not": "~{0}", "min": "min({0}, {1})", "max": "max({0}, {1})", "abs": "abs({0})",
    "div": "int_div({0}, {1})", "rem": "{0} - int_div({0}, {1}) * {1}",
    "shl": "{0} << min({1} % 2**32, 64)", "shr": "{0} >> {1} % 2**32",
    "prmt": "permute({0} | {1} << 32, {2})", "dp4a": "dot_bytes({0}, {1}) + {2}",
    "bfe": "{0} >> {1} & (1 << {2}) - 1",
    "bfi": "{1} & ~((1 << {3}) - 1 << {2}) | ({0} & (1 << {3}) - 1) << {2}",
}  # fmt: skip
_REAL = {name: _INTEGER[name] for name in ("mov", "add", "sub", "mul", "neg", "abs")} | {
    "fma": "np.longdouble({0}) * {1} + {2}", "div": "{0} / {1}", "rcp": "1 / {0}",
    "sqrt": "np.sqrt({0})", "ex2": "np.exp2({0})", "min": "np.fmin({0}, {1})",
    "max": "np.fmax({0}, {1})", "copysign": "np.copysign({1}, {0})",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FACTORS = {
    ("rn", "f16x2", "f32"): "float16",
    ("rn", "bf16x2", "f32"): "bfloat16",
}
# Every thread of a warp must reach the very same one of these, and not a copy in another branch.
_ALIGNED = ("bar.sync", "mma.sync")
_SPECIAL = {"%tid.x": "launch.thread_index()", "shared_memory": "0"} | {
    f"%{name}.{axis}": f"launch.{method}()[{index}]"
    for name, method in (("ctaid", "block_index"), ("nctaid", "grid_size"))
    for index, axis in enumerate("xyz")
}
_NAMES = {
    "np": np,
    "f32": np.float32,
    "f64": np.float64,
    "f16": np.float16,
    "permute": lambda both, picks: sum(
        (both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i for i in range(4)
    ),
    "dot_bytes": lambda a, b: int(np.dot(*np.int32([[a], [b]]).view(np.int8).astype(int))),
    "int_div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "to_bits": lambda real: int.from_bytes(real.tobytes(), "little"),
    "from_bits": lambda kind, word: np.frombuffer(struct.pack("<Q", word), kind)[0],
}


def _real_type(operand):
    """That of a register or a literal, or None for an integer."""
    is_double = operand.startswith(("%fd", "0d"))
    return "f64" if is_double else "f32" if operand.startswith(("%f", "0f")) else None


def _name(register):
    return register.replace("%", "_")


def _read(operand, kind):
    """Registers hold integers without sign, so a signed type converts them."""
    if operand in _SPECIAL:
        return _SPECIAL[operand]
    real = _real_type(operand)
    if not operand.startswith("%"):
        value = f"from_bits({real}, 0x{operand[2:]})" if real else str(int(operand.rstrip("U"), 0))
    else:
        value = _name(operand)
    if kind == "pred" or (real and kind[0] == "f"):
        return value
    if real or kind[0] == "f":
        return f"to_bits({value})" if real else f"from_bits({kind}, {value})"
    half = 1 << int(kind[1:]) - 1
    if kind[0] == "s":
        return f"((({value} & {2 * half - 1}) ^ {half}) - {half})"
    return f"({value} & {2 * half - 1})"


def _write(register, kind, value):
    if kind[0] == "f":
        value = f"{kind}({value})" if _real_type(register) else f"to_bits({kind}({value}))"
    elif kind != "pred":
        value = f"({value}) & {2 ** int(kind[1:]) - 1}"
        if real := _real_type(register):
            value = f"from_bits({real}, {value})"
    return f"{_name(register)} = {value}"


def _address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return f"({_read(base, 'u64')} + {offset or 0}) % 2**64"


def _elements(operand):
    return re.findall(r"[^{}, ]+", operand)


def _access_bits(op, method, kind, values, address):
    element = {"8": "np.uint8", "16": "np.uint16"}.get(kind[1:], "np.int32")
    if op == "st":
        return f"launch.{method}({address}, {element}({_read(values[0], kind)}))"
    loaded = f"np.ravel(launch.{method}({element}, {address}))"
    if len(values) == 2:  # half a vector
        halves = (f"launch.{method[:-7]}({element}, {address} + {byte})" for byte in (0, 4))
        loaded = f"[{', '.join(halves)}]"
    writes = (_write(value, kind, f"int(loaded[{i}])") for i, value in enumerate(values))
    return "; ".join([f"loaded = {loaded}", *writes])


def _access(op, suffixes, operands):
    kind, method = (
        suffixes[-1],
        {"ld": "load", "st": "store"}[op] + "_shared" * ("shared" in suffixes),
    )
    if "param" in suffixes:
        number, offset = re.search(r"_param_(\d+)\+?(\d*)]", operands[1]).groups()
        return _write(operands[0], kind, f"words[{number}] >> {8 * int(offset or 0)}")
    assert {"global", "shared"} & set(suffixes) and "nc" not in suffixes, suffixes
    values, address = operands if op == "ld" else operands[::-1]
    values, address, real = _elements(values), _address(address), f"f{kind[1:]}"
    if "acquire" in suffixes:
        return _write(values[0], kind, f"launch.arrivals({address})")
    if len(values) > 1:
        method += "_vector"
    # These are bits, which must stay as they are.
    if kind[1:] in ("8", "16") or (op == "ld" and kind in ("u32", "b32")):
        return _access_bits(op, method, kind, values, address)
    if op == "st":
        stored = "".join(f"{_read(value, real)}, " for value in values)
        return f"launch.{method}({address}, {f'({stored})' if len(values) > 1 else stored})"
    loaded = [f"loaded[{index}]" for index in range(len(values))] if len(values) > 1 else ["loaded"]
    writes = (_write(value, real, element) for value, element in zip(values, loaded, strict=True))
    return "; ".join([f"loaded = launch.{method}({real}, {address})", *writes])


def _communication(opcode, operands):
    match opcode.split("."):
        case ["bar", "sync"]:
            return "launch.sync_threads()"
        case ["shfl", "sync", "bfly", "b32"]:
            value, distance, clamp, mask = (_read(operand, "u32") for operand in operands[1:])
            moved = _write(
                operands[0].split("|")[0], "u32", f"launch.exchange({value}, {distance})"
            )
            return f"assert ({clamp}, {mask}) == (31, 2**32 - 1); {moved}"
        case ["cp", "async", "commit_group"]:
            return "launch.commit_copies()"
        case ["cp", "async", "wait_group"]:
            return f"launch.wait_for_copies({operands[0]})"
        case ["cp", "async", _, "shared", "global"]:
            target, source = map(_address, operands[:2])
            return (
                f"launch.start_copy({operands[2]}, {target}, {source}, {_read(operands[3], 'u32')})"
            )
        case ["red", "release", "gpu", "global", "add", "u64"] if operands[1] == "1":
            return f"launch.arrive({_address(operands[0])})"
        case ["red", "global", "add", kind]:
            return f"launch.atomic_add({_address(operands[0])}, {_read(operands[1], kind)})"
        case ["mma", *_]:
            d, *given = map(_elements, operands)
            fragments = ", ".join(
                f"[{', '.join(_read(value, kind) for value in values)}]"
                for values, kind in zip(given, ("u32", "u32", "f32"), strict=True)
            )
            call = f"launch.mma({tensor_cores.dtype_of_instruction(opcode)!r}, [({fragments})])"
            return f"(({', '.join(map(_name, d))}),) = {call}"
        case ["barrier", "cluster", step]:  # they come as a pair
            return "launch.sync_cluster()" if step == "wait" else "pass"
        case ["mbarrier", "init", "shared::cta", "b64"] if operands[1] == "1":
            return f"launch.init_barrier({_address(operands[0])}, True)"
        case ["mbarrier", "arrive", "expect_tx", "shared::cta", "b64"]:
            return f"launch.expect_bytes({_address(operands[1])}, {operands[2]}, True)"
        case ["mbarrier", "try_wait", "parity", "acquire", "cluster", "shared::cta", "b64"]:
            call = f"launch.wait_for_bytes({_address(operands[1])}, {_read(operands[2], 'u32')})"
            return f"{call}; {_name(operands[0])} = True"
        case ["mapa", "shared::cluster", "u32"]:  # the block is the highest byte
            address, block = (_read(operand, "u32") for operand in operands[1:])
            return _write(operands[0], "u32", f"{address} + ({block} << 24)")
        case ["st", "async", "weak", "shared::cluster", _, "v4", "b32"]:
            address, barrier = (f"divmod({_address(operands[i])}, 2**24)" for i in (0, 2))
            words = ", ".join(_read(word, "s32") for word in _elements(operands[1]))
            call = f"launch.send_vector(*{address}, {barrier}[1], [{words}], True)"
            return f"assert {address}[0] == {barrier}[0]; {call}"
        case ["prefetch", "global", "L1"]:
            return f"launch.prefetch({_address(operands[0])})"
    raise NotImplementedError(opcode)


def _arithmetic(op, suffixes, target, sources):
    kind = suffixes[-1]
    if op == "mov" and "{" in target:
        halves = zip(_elements(target), (0, 32), strict=True)
        return "; ".join(_write(h, "b32", f"{_read(sources[0], kind)} >> {n}") for h, n in halves)
    if op == "mov" and "{" in sources[0]:
        low, high = (_read(half, "b32") for half in _elements(sources[0]))
        return _write(target, kind, f"{low} | {high} << 32")
    if op == "cvt" and (dtype := _FACTORS.get(tuple(suffixes))):  # the last source is the low half
        values = ", ".join(_read(source, "f32") for source in reversed(sources))
        return _write(target, "b32", f"int(launch.round_factors({dtype!r}, [{values}])[0])")
    if op == "selp":
        first, second = (_read(source, kind) for source in sources[:2])
        return _write(target, kind, f"{first} if {_name(sources[2])} else {second}")
    values = [_read(source, kind) for source in sources]
    if op == "setp":
        test = f"{values[0]} {_COMPARISONS[suffixes[0][:2]]} {values[1]}"
        unordered = f"np.isnan({values[0]}) or np.isnan({values[1]})"
        if kind[0] == "f" and suffixes[0] in ("ne", *(f"{name}u" for name in _COMPARISONS)):
            test += f" and not ({unordered})" if suffixes[0] == "ne" else f" or {unordered}"
        return _write(target, "pred", test)
    if op == "max" and "NaN" in suffixes:
        return _write(target, kind, f"np.maximum({values[0]}, {values[1]})")
    if op == "cvt":
        rounding = {"rni": "np.rint", "rzi": "np.trunc", "rmi": "np.floor"}.get(suffixes[0], "")
        value = f"{rounding}({values[0]})"
        value = f"min(max({value}, 0), 1)" if "sat" in suffixes else value
        return _write(target, suffixes[-2], value if suffixes[-2][0] == "f" else f"int({value})")
    if kind == "pred":
        return _write(
            target, kind, f"bool(({_INTEGER[op].format(*map('int({})'.format, values))}) & 1)"
        )
    if "wide" in suffixes:
        kind = f"{kind[0]}{2 * int(kind[1:])}"
        values[2:] = [_read(source, kind) for source in sources[2:]]
    value = (_REAL if kind[0] == "f" else _INTEGER)[op].format(*values)
    if kind == "f32" and op == "fma" and suffixes[0] in ("rm", "rz"):
        raise NotImplementedError("directed rounding")
    return _write(target, kind, f"({value}) >> {kind[1:]}" if "hi" in suffixes else value)


def _statement(opcode, operands):
    op, *suffixes = opcode.split(".")
    if op == "ret":
        return "return"
    if op == "trap":
        return "launch.trap(True)"
    if op in ("ld", "st") and "async" not in suffixes:
        return _access(op, suffixes, operands)
    if op in ("bar", "barrier", "mbarrier", "mapa", "st", "shfl", "cp", "red", "prefetch", "mma"):
        return _communication(opcode, operands)
    return _arithmetic(op, suffixes, operands[0], operands[1:])


def translate(ptx):
    """A function of (launch, words, meet). Each run of straight-line code is one `if` of a loop."""
    body = ptx[ptx.index(".entry") :].split("{", 1)[1]
    body = re.sub(r"//.*|\.(reg|pragma) .*?;|^\s*[{}]\s*$", "", body, flags=re.MULTILINE)
    runs, labels = [[]], {}
    for site, text in enumerate(re.findall(r"\$\w+:|[^\s;][^;]*", body)):
        if text.endswith(":"):
            labels[text[:-1]] = len(runs)
            runs.append([])
            continue
        negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", text, re.S).groups()
        operands = re.findall(r"\{.*?}|[^,\s]+", rest)
        is_branch = opcode.startswith("bra")
        statement = f"run = labels['{operands[0]}']" if is_branch else _statement(opcode, operands)
        if opcode.startswith(_ALIGNED):
            statement = f"passed += 1; meet(passed, {site}); {statement}"
        condition = f"if {'not ' * bool(negated)}{_name(guard)}: " if guard else ""
        runs[-1].append(condition + statement)
        runs += [[]] * is_branch
    registers = " = ".join(sorted({_name(r) for r in re.findall(r"%(?:p|r|rd|rs)\d+", body)}))
    lines = ["def thread(launch, words, meet):", f" run = passed = {registers} = 0", " while True:"]
    for index, run in enumerate(runs):
        lines += [f"  if run == {index}:", f"   run = {index + 1}", *(f"   {line}" for line in run)]
    names = _NAMES | {"labels": labels}
    exec("\n".join(lines), names)
    return names["thread"]


def run_translated(thread, launch, words):
    sites = {}

    def meet(count, site):
        warp = launch.block_index(), launch.thread_index() // WARP
        if sites.setdefault((warp, count), site) != site:
            raise Fault("the threads of a warp are at different aligned instructions")

    launch.run(lambda: thread(launch, words, meet))


class AssemblyDevice(EmulatedDevice):
    def __init__(self):
        super().__init__()
        self._threads = {}

    def execute(self, kernel, grid, words):
        if kernel not in self._threads:
            ptx = compiled(kernel, self.target.name).ptx
            assert len(re.findall(r"\.param \.u64 ", ptx)) == ptx.count(".param ") == len(words)
            self._threads[kernel] = translate(ptx)
        run_translated(
            self._threads[kernel], Launch(self.memory, self._random, kernel, grid), words
        )
