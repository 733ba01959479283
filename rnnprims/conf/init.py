"""`init_conf`: the conf of a problem on a machine."""

from dataclasses import replace
from operator import attrgetter

from rnnprims.conf.desc import RnnDesc, has_integer_weights, interface_of, programs_of
from rnnprims.conf.layout import lay_out_weights
from rnnprims.conf.regions import regions_of
from rnnprims.conf.rnn import Region, RnnConf, get_good_ld, has_bf16_products, state_offsets
from rnnprims.conf.target import Target
from rnnprims.runtime import pickling


def init_conf(desc: RnnDesc, target: Target, prop_kind: str, engine: str = "cpu") -> RnnConf:
    """A pure function of its arguments."""
    if programs_of(desc)[0].phases:
        raise ValueError(
            f"cell: expected no inner axis, found {desc.cell!r}. That runs in a Network or a "
            "Recurrent, but not in a primitive"
        )
    training, backward = prop_kind != "forward_inference", prop_kind == "backward"
    bf16 = has_bf16_products(desc, target)
    rounds = bf16 and not desc.weights_dtype
    layout = lay_out_weights(desc, engine, training, target.int8_group, rounds)
    item, n_dir, n_states = layout.itemsize, desc.num_directions, layout.program.n_states
    joins = n_dir == 2 and desc.merge == "each_layer"
    gates_ld = get_good_ld(sum(p.columns for p in layout.parts if p.part.kind != "vectors"), item)
    all_parts = get_good_ld(sum(part.columns for part in layout.parts), item)
    interface = interface_of(desc, layout.program)
    h_size, c_width = interface.states[0].width, state_offsets(interface, layout.block)[-1]
    inputs = [desc.layer_input_size(layer) for layer in range(min(desc.num_layers, 2))]
    # A stage's converted operand has the input's ld too. Backward, it is a part of the gate
    # gradients in bfloat16, which takes half the room.
    if bf16 and backward:
        inputs += [part.columns // 2 for part in layout.parts]
    elif bf16 or has_integer_weights(desc):
        inputs += [h_size, *(part.units for part in layout.parts)]
    conf = RnnConf(
        desc=desc,
        target=target,
        weights_layout=layout,
        is_fwd=not backward,
        is_training=training,
        n_layer=desc.num_layers,
        n_iter=desc.steps,
        n_dir=n_dir,
        n_states=n_states,
        mb=desc.batch,
        slc=desc.input_size,
        sic=h_size,
        dic=desc.hidden_size,
        dlc=desc.output_size,
        gates_ws_ld=gates_ld,
        diff_gates_ws_ld=all_parts if engine == "cuda" else gates_ld,  # see `diff_vectors`
        states_ws_ld=get_good_ld(h_size, item),
        c_states_ws_ld=get_good_ld(c_width, item) if c_width else 0,
        layer_ws_ld=get_good_ld(desc.output_size if joins else n_dir * desc._y_size, item),
        input_ws_ld=get_good_ld(max(inputs), item),
        stack_layers=1 if training or joins or not interface.y_is_h else desc.num_layers,
        regions={},
    )
    return replace(conf, regions=regions_of(conf))


pickling.register("conf", RnnConf, attrgetter("desc", "target", "prop_kind"), init_conf)
pickling.register("target", Target)
pickling.register("region", Region)
