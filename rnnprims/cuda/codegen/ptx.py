"""The instructions that kernels are made of. No other module emits anything but arithmetic.

Addresses count bytes: global ones are absolute, and shared ones start at 0. `real` is np.float32
or np.float64, or in a load any of `values.ELEMENTS`. A *vector* is a tuple of those that fill 16
aligned bytes. An access whose `when` is false touches no memory, and loads zeros.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from rnnprims.cuda.codegen.jit import unrolled
from rnnprims.cuda.codegen.values import ELEMENTS, REALS, WORD, IrValue, alike, builder, lift

VECTOR = 16  # bytes
WARP = 32
# A poll is a round trip to L2 or longer, so this is several seconds. Unlike a clock, the count
# stands still while another process has the GPU.
MOST_POLLS = 1 << 25

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_I8, _I16, _I32, _VOID = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.VoidType()
_FLOAT = REALS[np.float32]
_CONSTRAINTS = {_I16: "h", _I32: "r", WORD: "l", _FLOAT: "f", REALS[np.float64]: "d"}
_SUFFIXES = {_I16: "u16", _I32: "u32", WORD: "u64", _FLOAT: "f32", REALS[np.float64]: "f64"}


def _call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module, kind = builder().module, ir.FunctionType(result, [a.type for a in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def _assembly(text: str, result: ir.Type, *arguments: ir.Value, pure: bool = False) -> ir.Value:
    """Unless it is `pure`, no access to memory moves across it."""
    constraints = [] if result == _VOID else ["=" + _CONSTRAINTS[result]]
    constraints += [_CONSTRAINTS[a.type] for a in arguments] + ["~{memory}"] * (not pure)
    kind = ir.FunctionType(result, [a.type for a in arguments])
    return builder().asm(kind, text, ",".join(constraints), arguments, side_effect=not pure)


def _with_guard(*lines: str) -> str:
    """NVVM passes no predicates to inline assembly. The assembler folds this one's conversions."""
    return "\n".join(("{", ".reg .pred %guard;", *lines, "}"))


def _predicated(text: str, when: Any, *arguments: ir.Value, result: ir.Type = _VOID) -> ir.Value:
    """A branch would end the run of instructions within which the assembler hides latencies. Any
    `result` is 0 unless the instruction runs."""
    if when is True:
        return _assembly(text, result, *arguments)
    lines = [f"setp.ne.u32 %guard, ${len(arguments) + (result != _VOID)}, 0;", f"@%guard {text}"]
    if result != _VOID:
        lines.insert(1, f"@!%guard mov.b{_SUFFIXES[result][1:]} $0, 0;")
    return _assembly(_with_guard(*lines), result, *arguments, builder().zext(lift(when).ir, _I32))


def _narrow(word: Any) -> ir.Value:
    return builder().trunc(lift(word).ir, _I32)


def _displaced(base: ir.Value, address: Any, kind: ir.Type) -> ir.Value:
    byte = builder().gep(base, [WORD(lift(address).offset)])
    return builder().bitcast(byte, kind.as_pointer(base.type.addrspace))


def _global(address: Any, kind: ir.Type) -> ir.Value:
    return _displaced(
        builder().inttoptr(lift(address).base, _I8.as_pointer(_GLOBAL)), address, kind
    )


def _shared(address: Any, kind: ir.Type) -> ir.Value:
    module = builder().module
    memory = module.globals.get("shared_memory")
    if memory is None:
        memory = ir.GlobalVariable(module, ir.ArrayType(_I8, 0), "shared_memory", _SHARED)
        memory.linkage, memory.align = "external", VECTOR
    return _displaced(builder().gep(memory, [WORD(0), lift(address).base]), address, kind)


def _shared_word(address: Any) -> ir.Value:
    """For inline assembly, which adds the address's `offset`."""
    return builder().ptrtoint(_shared(IrValue(lift(address).base), _I8), _I32)


def _vector_type(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, 2 if element == REALS[np.float64] else 4)


def _split(vector: ir.Value) -> tuple[IrValue, ...]:
    lanes = range(vector.type.count)
    return tuple(IrValue(builder().extract_element(vector, _I32(lane))) for lane in lanes)


def _store_vector(pointer: Callable[..., ir.Value], address: Any, elements: Any) -> None:
    vector = _vector_type(lift(elements[0]).type)(ir.Undefined)
    for lane, element in enumerate(elements):
        vector = builder().insert_element(vector, lift(element).ir, _I32(lane))
    builder().store(vector, pointer(address, vector.type), VECTOR)


def _only(when: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if when is True else builder().if_then(lift(when).ir)


def branch(when: Any, compute: Callable[[], Any], otherwise: Any) -> tuple[Any, ...]:
    """The numbers that `compute` gives, which runs only if `when` is true; or else those others."""
    if isinstance(when, bool):
        return tuple(compute() if when else otherwise)
    before = builder().block
    with _only(when):
        computed, inside = compute(), builder().block
    merged = [builder().phi(lift(value).type) for value in computed]
    for phi, value, other in zip(merged, computed, otherwise, strict=True):
        phi.add_incoming(lift(value).ir, inside)
        phi.add_incoming(lift(other).ir, before)
    return tuple(map(IrValue, merged))


def _load(kind: ir.Type, address: Any, when: Any, align: int | None = None) -> ir.Value:
    """LLVM may drop or merge the load of a word, but cannot see into the predicated ones."""
    if when is True:
        return builder().load(_global(address, kind), align=align)
    if kind != WORD and kind in _SUFFIXES:
        text = f"ld.global.{_SUFFIXES[kind]} $0, [$1+{lift(address).offset}];"
        return _predicated(text, when, lift(address).base, result=kind)
    load = functools.partial(_load, kind, address, True, align)
    return branch(when, lambda: [IrValue(load())], [IrValue(kind(None))])[0].ir


# Where a thread is.


def _special(name: str) -> IrValue:
    return IrValue(builder().zext(_call(f"llvm.nvvm.read.ptx.sreg.{name}", _I32), WORD))


@unrolled
def thread_index() -> Any:
    return _special("tid.x")


@unrolled
def block_index() -> Any:
    return tuple(_special(f"ctaid.{axis}") for axis in "xyz")


@unrolled
def grid_size() -> Any:
    return tuple(_special(f"nctaid.{axis}") for axis in "xyz")


@unrolled
def clock() -> Any:
    """The SM's count of clock cycles."""
    return IrValue(_assembly("mov.u64 $0, %clock64;", WORD))


# Global memory. Loads are never of the read-only kind, which may not see other blocks' stores.


@unrolled
def load_word(address: Any, when: Any = True) -> Any:
    return IrValue(_load(WORD, address, when))


@unrolled
def load(real: Any, address: Any, when: Any = True) -> Any:
    return IrValue(_load(ELEMENTS[real], address, when))


@unrolled
def load_vector(real: Any, address: Any, when: Any = True) -> Any:
    return _split(_load(_vector_type(ELEMENTS[real]), address, when, VECTOR))


@unrolled
def store(address: Any, value: Any, when: Any = True) -> None:
    address, value = lift(address), lift(value)
    if when is not True and value.type in _SUFFIXES:
        text = f"st.global.{_SUFFIXES[value.type]} [$0+{address.offset}], $1;"
        _predicated(text, when, address.base, value.ir)
    else:
        with _only(when):
            builder().store(value.ir, _global(address, value.type))


@unrolled
def store_vector(address: Any, vector: Any, when: Any = True) -> None:
    with _only(when):
        _store_vector(_global, address, vector)


def store_pair(address: Any, reals: Any, when: Any) -> None:
    """Two float32, aligned to their total size."""
    text = f"st.global.v2.f32 [$0+{address.offset}], {{$1, $2}};"
    _predicated(text, when, address.base, *(real.ir for real in reals))


@unrolled
def atomic_add(address: Any, value: Any, when: Any = True) -> None:
    _predicated(f"red.global.add.{_SUFFIXES[value.type]} [$0], $1;", when, address.ir, value.ir)


@unrolled
def prefetch(address: Any, when: Any = True) -> None:
    _predicated(f"prefetch.global.L1 [$0+{address.offset}];", when, address.base)


# Shared memory.


@unrolled
def load_shared(real: Any, address: Any) -> Any:
    return IrValue(builder().load(_shared(address, ELEMENTS[real])))


@unrolled
def load_shared_vector(real: Any, address: Any) -> Any:
    return _split(builder().load(_shared(address, _vector_type(ELEMENTS[real])), align=VECTOR))


@unrolled
def store_shared(address: Any, value: Any, when: Any = True) -> None:
    address, value = lift(address), lift(value)
    if when is True:
        builder().store(value.ir, _shared(address, value.type))
    else:
        text = f"st.shared.{_SUFFIXES[value.type]} [$0+{address.offset}], $1;"
        _predicated(text, when, _shared_word(address), value.ir)


@unrolled
def store_shared_vector(address: Any, vector: Any, when: Any = True) -> None:
    with _only(when):
        _store_vector(_shared, address, vector)


def start_copy(size: int, target: Any, source: Any, valid: Any, when: Any = True) -> None:
    """Starts to fill `size` aligned bytes of shared memory: `valid` bytes from global memory,
    then zeros. A whole vector is read from L2, not L1."""
    target, source, level = lift(target), lift(source), "cg" if size == VECTOR else "ca"
    text = f"cp.async.{level}.shared.global [$0+{target.offset}], [$1+{source.offset}], {size}, $2;"
    _predicated(text, when, _shared_word(target), source.base, _narrow(valid))


@unrolled
def commit_copies() -> None:
    """Makes one group of the copies that this thread has started since the last."""
    _assembly("cp.async.commit_group;", _VOID)


def wait_for_copies(pending: int) -> None:
    """Waits until all but this thread's latest `pending` groups of copies have arrived."""
    _assembly(f"cp.async.wait_group {pending};", _VOID)


# Between threads.


@unrolled
def sync_threads() -> None:
    _call("llvm.nvvm.barrier0", _VOID)


@unrolled
def arrive(counter: Any, when: Any = True) -> None:
    """Adds 1 to a word, with release semantics across the device."""
    _predicated("red.release.gpu.global.add.u64 [$0], 1;", when, counter.ir)


@unrolled
def arrivals(counter: Any) -> Any:
    """Reads a word, with acquire semantics across the device."""
    return IrValue(_assembly("ld.acquire.gpu.global.u64 $0, [$1];", WORD, counter.ir))


@unrolled
def trap(when: Any) -> None:
    """Ends the launch. The driver then reports an error to every later call of this process."""
    _predicated("trap;", when)


def spin(is_done: Callable[[], Any], when: Any = True) -> None:
    """Polls until `is_done`. If that never happens, the launch ends rather than hang the GPU."""
    with _only(when):
        emit = builder()
        before, loop, after = emit.block, emit.append_basic_block(), emit.append_basic_block()
        emit.branch(loop)
        emit.position_at_end(loop)
        polls, again = emit.phi(_I32), emit.append_basic_block()
        emit.cbranch(is_done().ir, after, again)
        emit.position_at_end(again)
        trap(IrValue(polls) == np.int32(MOST_POLLS))
        polls.add_incoming(_I32(0), before)
        polls.add_incoming(emit.add(polls, _I32(1)), again)
        emit.branch(loop)
        emit.position_at_end(after)


def exchange(reals: Any, distance: int) -> Any:
    """The `reals` of lane `lane ^ distance`. All lanes of the warp must call it together."""

    def shuffle(word: ir.Value) -> ir.Value:
        # Unlike inline assembly, the intrinsic is known to need the warp converged.
        butterfly, pair = _I32(3), ir.LiteralStructType([_I32, ir.IntType(1)])
        arguments = _I32(-1), butterfly, word, _I32(distance), _I32(WARP - 1)
        return builder().extract_value(_call("llvm.nvvm.shfl.sync.i32", pair, *arguments), 0)

    def move(value: ir.Value) -> ir.Value:
        emit = builder()
        if value.type in (_FLOAT, _I32):
            return emit.bitcast(shuffle(emit.bitcast(value, _I32)), value.type)
        bits = emit.bitcast(value, WORD)
        low, high = (shuffle(emit.trunc(half, _I32)) for half in (bits, emit.lshr(bits, WORD(32))))
        bits = emit.or_(emit.zext(low, WORD), emit.shl(emit.zext(high, WORD), WORD(32)))
        return emit.bitcast(bits, value.type)

    return tuple(IrValue(move(lift(value).ir)) for value in reals)


# Between the blocks of a cluster, from sm_90 on. A *barrier* is a word of shared memory that counts
# the bytes which other blocks send. It starts a new round when all that were expected have come.


def init_barrier(barrier: Any, when: Any) -> None:
    text = f"mbarrier.init.shared::cta.b64 [$0+{lift(barrier).offset}], 1;"
    _predicated(text, when, _shared_word(barrier))


def sync_cluster() -> None:
    _assembly("barrier.cluster.arrive; barrier.cluster.wait;", _VOID)


def expect_bytes(barrier: Any, count: int, when: Any) -> None:
    """Once in each round, before or after the bytes come."""
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0+{lift(barrier).offset}], {count};"
    _predicated(text, when, _shared_word(barrier))


def send_vector(block: Any, address: Any, barrier: Any, vector: Any, when: Any) -> None:
    """Stores four int32 in the shared memory of that block, and counts them at its barrier."""
    text, places = "mapa.shared::cluster.u32 $0, $1, $2;", (lift(address), lift(barrier))
    theirs = [_assembly(text, _I32, _shared_word(p), _narrow(block), pure=True) for p in places]
    text = (
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        f"[$0+{places[0].offset}], {{$2, $3, $4, $5}}, [$1+{places[1].offset}];"
    )
    _predicated(text, when, *theirs, *(word.ir for word in vector))


def wait_for_bytes(barrier: Any, parity: Any) -> None:
    """Waits for the end of an even round, or an odd one."""
    text = _with_guard(
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 "
        f"%guard, [$1+{lift(barrier).offset}], $2;",
        "selp.u32 $0, 1, 0, %guard;",
    )
    spin(
        lambda: (
            IrValue(_assembly(text, _I32, _shared_word(barrier), _narrow(parity))) != np.int32(0)
        )
    )


# Arithmetic.


@unrolled
def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return IrValue(builder().select(condition.ir, *alike(if_true, if_false)))


@unrolled
def fresh(word: Any) -> Any:
    """Returns `word` through an opaque move. The word is then computed here and only here, and what
    follows from it is not hoisted above. So this chooses between registers and instructions."""
    return IrValue(_assembly("mov.b64 $0, $1;", WORD, lift(word).ir))


@unrolled
def small(word: Any) -> Any:
    """A word that fits in an int32. Two of these are compared and added in 32 bits."""
    return IrValue(builder().sext(_narrow(word), WORD))


@unrolled
def below(index: Any, count: Any) -> Any:
    """Whether 0 <= index < count, in one instruction. Both fit in an int32, and `count` is not
    negative."""
    return IrValue(builder().icmp_unsigned("<", _narrow(index), _narrow(count)))


@unrolled
def low(word: Any) -> Any:
    """A word modulo 2**32. As an index, it is multiplied by a stride in half the instructions."""
    return IrValue(builder().zext(_narrow(word), WORD))


@unrolled
def quotient(dividend: Any, divisor: Any) -> Any:
    """Divides numbers below 2**32, which is several times faster than a 64-bit division."""
    return IrValue(builder().zext(builder().udiv(_narrow(dividend), _narrow(divisor)), WORD))


@unrolled
def from_bits(real: Any, word: Any) -> Any:
    """The real in the low bytes of a word."""
    return IrValue(builder().bitcast(_narrow(word) if real is np.float32 else word.ir, REALS[real]))


def to_real(real: Any, word: Any) -> Any:
    """The real nearest to a word that fits in an int32."""
    return IrValue(builder().sitofp(_narrow(word), REALS[real]))


def _libdevice(name: str, *arguments: Any) -> IrValue:
    operands = [lift(argument).ir for argument in arguments]
    kind = operands[0].type
    return IrValue(_call(f"__nv_{name}{'f' * (kind == _FLOAT)}", kind, *operands))


def fma(first: Any, second: Any, addend: Any) -> Any:
    return _libdevice("fma", first, second, addend)


def dot(first: Any, second: Any, total: Any) -> Any:
    for pair in zip(first, second, strict=True):
        total = fma(*pair, total)
    return total


def maximum(first: Any, second: Any) -> Any:
    """The larger of two float32, or NaN if either is NaN."""
    return IrValue(_assembly("max.NaN.f32 $0, $1, $2;", _FLOAT, *alike(first, second), pure=True))


def function(name: str, x: Any) -> Any:
    """abs, or one of `expr.FUNCTIONS` but the sigmoid, within two units in the last place."""
    return _libdevice("fabs" if name == "abs" else name, x)


def rounded_product(first: Any, second: Any) -> Any:
    """The compilers fuse any other with an addition."""
    operands = alike(first, second)
    kind = operands[0].type
    return IrValue(_assembly(f"mul.rn.{_SUFFIXES[kind]} $0, $1, $2;", kind, *operands, pure=True))


def divide(dividend: Any, divisor: Any) -> Any:
    operands = alike(dividend, divisor)
    if operands[0].type == _FLOAT:  # two units in the last place, and no subroutine
        return IrValue(_assembly("div.full.f32 $0, $1, $2;", _FLOAT, *operands, pure=True))
    return IrValue(builder().fdiv(*operands))


def odds_against(x: Any) -> Any:
    """exp(-x). In float32 it is off by as much as a rounding of x would make it."""
    x = lift(x)
    if x.type != _FLOAT:
        return function("exp", -x)
    exponent = x * np.float32(-1 / math.log(2))
    return IrValue(_assembly("ex2.approx.ftz.f32 $0, $1;", _FLOAT, exponent.ir, pure=True))


def logistic(x: Any) -> Any:
    """1 / (1 + exp(-x)). In float32 it takes four instructions."""
    odds = odds_against(x)
    if odds.type != _FLOAT:
        return divide(np.float64(1), odds + np.float64(1))
    total = odds + np.float32(1)
    return IrValue(_assembly("rcp.approx.ftz.f32 $0, $1;", _FLOAT, total.ir, pure=True))


# Narrow numbers.


def convert(kind: Any, number: Any) -> Any:
    """An int32 or a uint8 as a float32, or a float32 from 0 to 255 as a uint8."""
    emit = builder()
    if kind is np.uint8:  # in assembly, where a NaN gives 0 and not an undefined value
        whole = _assembly("cvt.rni.u32.f32 $0, $1;", _I32, number.ir, pure=True)
        return IrValue(emit.trunc(whole, _I8))
    return IrValue((emit.uitofp if number.type == _I8 else emit.sitofp)(number.ir, _FLOAT))


def widen(dtype: str, pair: Any) -> tuple[Any, Any]:
    """The two float16 or bfloat16 in an int32, as float32. This is never hoisted out of a loop,
    where weights would then take twice the registers."""
    emit = builder()
    word = emit.asm(ir.FunctionType(_I32, [_I32]), "mov.b32 $0, $1;", "=r,r", [pair.ir], True)
    if dtype == "bfloat16":
        halves = emit.shl(word, _I32(16)), emit.and_(word, _I32(-0x10000))
        low, high = (emit.bitcast(half, _FLOAT) for half in halves)
    else:
        halves = word, emit.lshr(word, _I32(16))
        low, high = (_assembly("cvt.f32.f16 $0, $1;", _FLOAT, half, pure=True) for half in halves)
    return IrValue(low), IrValue(high)


def load_half(dtype: str, address: Any, when: Any = True) -> Any:
    """A float16 or a bfloat16, as a float32."""
    bits = _load(ELEMENTS[np.uint16], address, when)
    return widen(dtype, IrValue(builder().zext(bits, _I32)))[0]


def to_half(dtype: str, real: Any) -> Any:
    """The bits of the nearest float16 or bfloat16."""
    (pair,) = round_factors(dtype, (real, real))
    return IrValue(builder().trunc(pair.ir, _I16))


def low_bytes(reals: Any) -> Any:
    """The lowest byte of each of four float32, as one int32."""

    def pick(selector: int, *words: ir.Value) -> ir.Value:
        return _assembly(f"prmt.b32 $0, $1, $2, {selector};", _I32, *words, pure=True)

    words = [builder().bitcast(real.ir, _I32) for real in reals]
    return IrValue(pick(0x5410, pick(0x40, *words[:2]), pick(0x40, *words[2:])))


def dot_bytes(first: Any, second: Any, total: Any) -> Any:
    """As `dot`, where each int32 is four int8. The sum is exact."""
    for pair in zip(first, second, strict=True):
        operands = (lift(operand).ir for operand in (*pair, total))
        total = IrValue(_assembly("dp4a.s32.s32 $0, $1, $2, $3;", _I32, *operands, pure=True))
    return total


# Tensor cores. The `dtype` of their factors is "tf32", "float16" or "bfloat16".

_FACTOR_TYPES = {"tf32": "tf32", "float16": "f16", "bfloat16": "bf16"}


def round_factors(dtype: str, reals: Any) -> tuple[Any, ...]:
    """Rounds float32 to the nearest. Each int32 of the result has one tf32, or two 16-bit values
    with the first in its low half."""
    values = [lift(real).ir for real in reals]
    if dtype == "tf32":
        return tuple(map(_round_to_tf32, values))
    text, pairs = (
        f"cvt.rn.{_FACTOR_TYPES[dtype]}x2.f32 $0, $2, $1;",
        zip(values[::2], values[1::2], strict=True),
    )
    return tuple(IrValue(_assembly(text, _I32, *pair, pure=True)) for pair in pairs)


def _round_to_tf32(value: ir.Value) -> IrValue:
    """Adds half a unit in the last place, since the tensor cores drop the low bits. `cvt.rna` does
    the same in place, and then needs a third instruction to move the result into its fragment."""
    emit = builder()
    power = emit.bitcast(emit.and_(emit.bitcast(value, _I32), _I32(-1 << 23)), _FLOAT)
    return IrValue(emit.bitcast(fma(IrValue(power), np.float32(2**-11), IrValue(value)).ir, _I32))


def mma(dtype: str, fragments: Any) -> list[tuple[Any, ...]]:
    """A B + C for each (A, B, C) of `fragments`, which have 4 int32, 2 int32 and 4 float32. The
    shape is m16n8k8 for tf32 and m16n8k16 otherwise. All lanes of a warp must call it together."""
    name, k = _FACTOR_TYPES[dtype], 8 if dtype == "tf32" else 16
    text = (
        f"mma.sync.aligned.m16n8k{k}.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    kind = ir.FunctionType(ir.LiteralStructType([_FLOAT] * 4), [_I32] * 6 + [_FLOAT] * 4)
    instruction = ir.InlineAsm(kind, text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", side_effect=True)
    emit, results = builder(), []
    for a, b, c in fragments:
        operands = [lift(operand).ir for operand in (*a, *b, *c)]
        total = emit.call(instruction, operands, attrs=("convergent",))
        results.append(tuple(IrValue(emit.extract_value(total, index)) for index in range(4)))
    return results
