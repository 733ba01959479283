"""Links the executors, a plan, its kernels and its weights into one object file."""

import functools
from dataclasses import replace

import numpy as np

from rnnprims.conf.chain import ChainConf, inference_conf
from rnnprims.conf.chain_planner import chain_plan
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.init import init_conf
from rnnprims.conf.planner import plan_of
from rnnprims.conf.platforms import Platform
from rnnprims.conf.ports import Convention, ports_of, sequence_forms
from rnnprims.conf.rnn import RnnConf
from rnnprims.conf.target import Target
from rnnprims.cpu import entry, kernels
from rnnprims.cpu.arguments import port_table
from rnnprims.cpu.codegen import c_functions, cpu_check
from rnnprims.hosts.c import executors
from rnnprims.hosts.c.header import header_of
from rnnprims.jit.intrinsics import symbol_of
from rnnprims.jit.linker import ObjectFile
from rnnprims.runtime import forks
from rnnprims.runtime.records import NULL, Linked, Symbol

_UNUSED_ROLES = "lengths", "batch_sizes", "resets", "mask"
_MOST_CODE = 100_000  # bytes beside the weights
Conf = RnnConf | ChainConf


def conf_for(desc: RnnDesc, target: Target) -> Conf:
    return inference_conf(desc, lambda own, kind: init_conf(own, target, kind))


@forks.prepares
def build(
    name: str, conf: Conf, platform: Platform, packed: np.ndarray, initial: list[np.ndarray]
) -> tuple[str, bytearray]:
    """The header and the object file. Where the code would be large, the tiles for many rows are
    left out, which changes no bit."""
    net, code = _link(name, conf, platform, packed, initial)
    while len(code) > packed.nbytes + _MOST_CODE and len(tiles := conf.target.tiles) > 2:
        conf = conf_for(conf.desc, replace(conf.target, tiles=tiles[: max(len(tiles) // 2, 2)]))
        net, code = _link(name, conf, platform, packed, initial)
    return header_of(net, conf.desc.dtype, platform), code


def _link(
    name: str, conf: Conf, platform: Platform, packed: np.ndarray, initial: list[np.ndarray]
) -> tuple[c_functions.Exported, bytearray]:
    form, file = sequence_forms(conf.desc)[0], ObjectFile(platform)
    if isinstance(conf, ChainConf):
        plan, ports = chain_plan(conf, is_ragged=False), conf.ports(Convention((form,)), form)
        plan.chain.run_tiles, others = NULL, [p.plan for p in plan.chain.phases if not p.kernel]
    else:
        plan, ports, others = plan_of(conf), ports_of(conf, Convention((form,)), form), []
    for each in plan, *others:  # which runs on one thread, and does not train
        each.share = each.reserve = each.dropout_row = NULL
    ports = tuple(port for port in ports if port.role not in _UNUSED_ROLES)
    image, names, prefixes = Linked(plan), dict[Symbol, str](), dict[str, str]()
    for symbol in image.symbols:
        if symbol.library == "executor":
            names[symbol] = symbol_of(kernels.EXECUTORS[symbol.name])
            continue
        key, emit = kernels.library(conf.target, symbol.library, symbol.variant, True)
        if (key := f"{symbol.library} {key!r}") not in prefixes:
            prefixes[key] = f"rnnprims.{symbol.library}{len(prefixes)}."
            file.add(emit, prefixes[key], platform.features)
        names[symbol] = prefixes[key] + symbol.name
    rows = max((state.shape[1] for state in initial), default=0)
    net = c_functions.Exported(name, plan, ports, names, rows)

    file.add_source(executors.executors_source())
    if is_x86 := platform.architecture == "x86_64":
        file.add_source(cpu_check.X86_SOURCE)
    if c_functions.takes_shortcut(net):
        file.add(functools.partial(c_functions.emit_one_step, net=net), "", platform.features)
    file.add(lambda module: cpu_check.emit_is_supported(module, f"{name}_is_supported", platform))
    file.add(lambda m: c_functions.emit_sizes_and_reset(m, net, symbol_of(entry.most_scratch)))
    file.add(lambda m: c_functions.emit_run(m, net, symbol_of(executors.run_arrays), is_x86))
    states = (np.broadcast_to(state, (len(state), rows, state.shape[2])) for state in initial)
    file.add_data("rnnprims.plan", image.words.tobytes())
    file.add_data("rnnprims.ports", port_table([ports]).tobytes())
    file.add_data("rnnprims.scalars", plan.cells[0].scalars.tobytes())
    file.add_data("rnnprims.initial_state", b"".join(state.tobytes() for state in states))
    file.add_data("rnnprims.weights", packed.data)
    return net, file.finish([f"{name}_{function}" for function in c_functions.FUNCTIONS])
