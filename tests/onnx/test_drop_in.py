"""`InferenceSession` takes what ONNX Runtime's session takes, and does with it what that does."""

import os
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from rnnprims.hosts.onnx_runtime import library
from rnnprims.onnx import InferenceSession
from tests.support import isolation
from tests.support.gold import assert_close
from tests.support.onnx_models import (
    make_graph,
    make_model,
    make_node,
    needs_session,
    random_tensors,
    session_options,
    split,
)

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def problem(seed=0, hidden=32):
    """An LSTM and a MatMul, with its inputs and its weights."""
    rng = np.random.default_rng(seed)
    tensors = random_tensors("LSTM", rng, width=hidden, hidden=hidden)
    fed, stored = split({name: tensors[name] for name in "XWRB"})
    stored["M"] = rng.standard_normal((hidden, 40), np.float32)
    nodes = [make_node("LSTM", fed | stored, hidden_size=hidden)]
    nodes.append(helper.make_node("MatMul", ["Y", "M"], ["Z"]))
    return make_model(nodes, fed, stored), fed, stored


def saved(model, folder, external=False):
    """With `external`, each tensor is in a file of its name."""
    folder.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    spread = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(copy, folder / "model.onnx", save_as_external_data=external, **spread)
    return folder / "model.onnx"


def both(fed, *arguments, **keywords):
    """Our session, once it has agreed with ONNX Runtime's on the same arguments."""
    ours = InferenceSession(*arguments, **keywords)
    theirs = onnxruntime.InferenceSession(*arguments, **keywords)
    assert_close(ours.run(None, fed), theirs.run(None, fed), 1e-5)
    assert ours.get_providers() == theirs.get_providers()
    assert list(map(str, ours.get_outputs())) == list(map(str, theirs.get_outputs()))
    return ours


def taken(session):
    return [place.desc is not None for place in session.placements]


@needs_session
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ([None, [CPU]], {}),
        ([None, [CPU], [{}]], {}),
        ([], {"providers": [(CPU, {"use_arena": 0})]}),
        ([], {"providers": []}),
        ([], {"providers": [CUDA, CPU]}),
        ([], {"providers": onnxruntime.get_available_providers()[-2:]}),
        ([], {"providers": (CPU,), "provider_options": [{}]}),
        ([], {"disabled_optimizers": ["ConstantFolding"], "enable_fallback": 0}),
        ([], {"read_config_from_model": 1}),
    ],
)
def test_each_spelling_of_onnx_runtimes_arguments(positional, keywords, tmp_path):
    model, fed, _ = problem()
    assert taken(both(fed, saved(model, tmp_path), *positional, **keywords)) == [True]


def test_the_model_may_be_given_by_either_name():
    model, fed, _ = problem()
    expected = both(fed, path_or_bytes=model.SerializeToString()).run(None, fed)
    assert_close(InferenceSession(model=model).run(None, fed), expected, 0)
    with pytest.raises(TypeError, match=r"^model: .*both"):
        InferenceSession(model, path_or_bytes=model)
    with pytest.warns(UserWarning, match="^dtpye: unknown"):
        InferenceSession(model, dtpye="int8")


@pytest.mark.parametrize("disabled", [[], ["ConstantFolding"]])
def test_disabled_optimizers_and_profiling_are_honoured(tmp_path, disabled):
    (model, fed, _), options = problem(), session_options()
    model.graph.node.insert(0, helper.make_node("Neg", ["M"], ["negated"], "constant"))
    model.graph.node[-1].input[1] = "negated"
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(model, options, disabled_optimizers=disabled)
    session.run(None, fed)
    session.end_profiling()
    (profile,) = tmp_path.iterdir()
    assert ("constant_kernel_time" in profile.read_text()) == bool(disabled)


@needs_session
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_comes_before_the_cpus_keeps_the_nodes(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    model, fed, _ = problem()
    session = both(fed, model.SerializeToString(), None, [(CUDA, {}), CPU])
    assert session.placements[0].reason == f"{CUDA} comes first"
    expected = session.run(None, fed)
    session.set_providers([CPU, CUDA])
    assert taken(session) == [True]
    assert_close(session.run(None, fed), expected, 1e-5)


@needs_session
@pytest.mark.parametrize("name", ["W", "B", "M"])
@pytest.mark.parametrize("way", ["shared", "external", "file"])
def test_tensors_that_the_options_supply_are_used(tmp_path, way, name):
    (model, fed, stored), options = problem(), session_options()
    path, other = saved(model, tmp_path, external=way != "shared"), -stored[name]
    unchanged = InferenceSession(path).run(None, fed)[0]
    value = onnxruntime.OrtValue.ortvalue_from_numpy(other)
    files = {key: array.tobytes() for key, array in (stored | {name: other}).items()}
    if way == "shared":
        options.add_initializer(name, value)
    elif way == "external":
        options.add_external_initializers([name], [value])
    else:
        sizes = list(map(len, files.values()))
        options.add_external_initializers_from_files_in_memory([*files], [*files.values()], sizes)
    session = both(fed, path, options)
    assert np.abs(session.run(None, fed)[0] - unchanged).max() > 0.01
    assert taken(session) == [name == "M" and way != "file"]
    assert name == "M" or "sess_options supplies" in session.placements[0].reason


@needs_session
def test_options_serve_other_sessions_as_if_we_had_never_had_them(tmp_path, capfd):
    options = onnxruntime.SessionOptions()
    for seed in range(2):
        model, fed, _ = problem(seed)
        session = both(fed, saved(model, tmp_path / str(seed), external=True), options)
        assert taken(session) == [True]
        for each in (options, session.get_session_options()):
            with pytest.raises(RuntimeError):
                each.get_session_config_entry(DATA_FOLDER)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_options_own_folder_of_external_data_is_honoured(tmp_path, as_bytes):
    (model, fed, _), options = problem(), session_options()
    path = saved(model, tmp_path / "one", external=True)
    options.add_session_config_entry(
        DATA_FOLDER, str(saved(problem(1)[0], tmp_path / "other", external=True).parent)
    )
    both(fed, path.read_bytes() if as_bytes else path, options)


@needs_session
@pytest.mark.parametrize("name", ["optimised.onnx", "optimised.ort"])
def test_the_optimised_model_stands_alone_and_loads_again(tmp_path, name):
    (model, fed, _), options = problem(), session_options()
    options.optimized_model_filepath = path = str(tmp_path / name)
    session = InferenceSession(model, options)
    assert taken(session) == [True] and options.optimized_model_filepath == path
    assert_close(both(fed, path).run(None, fed), session.run(None, fed), 1e-5)


def test_a_model_that_only_onnx_runtime_reads_is_left_to_it(monkeypatch):
    model, fed, _ = problem()
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 13)
    assert both(fed, model.SerializeToString()).placements == ()


@needs_session
@pytest.mark.parametrize("declared", [[3, 2, 32], ["T", "N", 32], [None, 2, 32], [None, None, 32]])
@pytest.mark.parametrize("through", ["Identity", "Reshape", "Gelu", "overrides"])
def test_outputs_have_every_size_that_onnx_runtime_finds(through, declared):
    (model, fed, _), options = problem(), session_options()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, declared))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, ["Y", "Y_c"]))
    model.opset_import.add(domain="com.microsoft", version=1)
    before = {
        "Reshape": [
            helper.make_node("Reshape", ["x", "sizes"], ["X"]),
            helper.make_node("Shape", ["x"], ["sizes"]),
        ],
        "Gelu": [helper.make_node("Gelu", ["x"], ["X"], domain="com.microsoft")],
    }
    for node in before.get(through, [helper.make_node("Identity", ["x"], ["X"])]):
        model.graph.node.insert(0, node)
    if through == "overrides":
        options.add_free_dimension_override_by_name("N", 2)
    assert taken(both({"x": fed["X"]}, model.SerializeToString(), options)) == [True]


@needs_session
@pytest.mark.parametrize(
    ("attributes", "is_taken"),
    [
        ({"activations": ["Affine"]}, False),
        ({"activations": ["ScaledTanh"], "activation_alpha": [0.5]}, False),
        ({"activations": ["ThresholdedRelu"]}, False),
        ({"activations": ["ThresholdedRelu"], "activation_alpha": [2.0]}, True),
        ({"activations": ["HardSigmoid"]}, True),
        ({"clip": 0.0}, False),
    ],
)
def test_where_onnx_runtime_departs_from_the_specification_so_do_we(attributes, is_taken):
    fed = {"X": np.float32([0.5, 2, 3]).reshape(1, 3, 1)}
    stored = dict.fromkeys("WR", np.ones((1, 1, 1), np.float32))
    model = make_model([make_node("RNN", "XWR", hidden_size=1, **attributes)], fed, stored)
    assert taken(both(fed, model.SerializeToString())) == [is_taken]


@needs_session
def test_nodes_share_packed_weights_only_where_they_compute_the_same():
    _, fed, stored = problem()
    stored |= {"copy": stored["W"].copy(), "other": -stored["W"]}
    variants = [("W", 9.0), ("W", 9.0), ("copy", 9.0), ("other", 9.0), ("W", 0.1)]
    nodes = [
        helper.make_node("LSTM", ["X", w, "R"], [f"y{index}"], hidden_size=32, clip=clip)
        for index, (w, clip) in enumerate(variants)
    ]
    model = make_model(nodes, fed, stored, [node.output[0] for node in nodes])
    kernels = both(fed, model.SerializeToString(), session_options())._kernels
    places = [kernel._weights.ctypes.data for kernel in kernels]
    assert [places.index(each) for each in places] == [0, 0, 0, 3, 4]


@needs_session
@pytest.mark.parametrize("place", ["initializer", "float_data", "constant", "branch"])
def test_a_large_tensor_arrives_whole_and_outlives_its_file(tmp_path, place):
    model, fed, _ = problem()
    large, graph = np.random.default_rng(0).random((40, 8000), np.float32), model.graph
    tensor = numpy_helper.from_array(large, "large")
    if place == "float_data":
        tensor = helper.make_tensor("large", TensorProto.FLOAT, large.shape, large.ravel())
    if place == "constant":
        graph.node.append(helper.make_node("Constant", [], ["large"], value=tensor))
    elif place == "branch":
        branch = make_graph([helper.make_node("Neg", ["held"], ["out"])], stored={"held": large})
        graph.initializer.append(numpy_helper.from_array(np.array(True), "flag"))
        branches = dict.fromkeys(["then_branch", "else_branch"], branch)
        graph.node.append(helper.make_node("If", ["flag"], ["large"], **branches))
    else:
        graph.initializer.append(tensor)
    graph.node.append(helper.make_node("MatMul", ["Z", "large"], ["wide"]))
    graph.output.append(helper.make_empty_tensor_value_info("wide"))
    session = both(fed, path := saved(model, tmp_path))
    expected = session.run(None, fed)
    path.write_bytes(bytes(path.stat().st_size))
    assert taken(session) == [True]
    assert_close(session.run(None, fed), expected, 0)


@pytest.mark.linux
@needs_session
@isolation.isolated
def test_no_folder_need_be_writable():
    def refuse(*_, **__):
        raise FileNotFoundError("No usable temporary directory")

    tempfile.gettempdir = tempfile.mkdtemp = refuse
    library.exporting.cache_clear()
    model, fed, _ = problem(hidden=256)
    for _ in range(2):
        assert taken(both(fed, model.SerializeToString(), session_options())) == [True]


@pytest.mark.linux
@needs_session
@isolation.isolated
def test_the_operator_loads_without_memfd_too():
    del os.memfd_create
    library.exporting.cache_clear()
    model, fed, _ = problem()
    for _ in range(2):
        assert taken(both(fed, model.SerializeToString(), session_options())) == [True]


@pytest.mark.linux
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rnnprims.runtime.system.IS_LINUX": False, "rnnprims.runtime.system.IS_MACOS": True},
         "found macOS"),
        ({"platform.libc_ver": lambda: ("glibc", "2.17")}, "with glibc 2.17"),
        ({"platform.libc_ver": lambda: ("", "")}, "such as musl"),
        ({"platform.machine": lambda: "riscv64"}, "found linux on riscv64"),
        ({"onnxruntime.__version__": "1.23.2"}, "onnxruntime 1.24 or later"),
    ],
)  # fmt: skip
def test_where_the_operator_cannot_load_it_is_a_plain_session(monkeypatch, changes, reason):
    model, fed, _ = problem()
    for target, value in changes.items():
        monkeypatch.setattr(target, value)
    (place,) = both(fed, model.SerializeToString(), session_options()).placements
    assert place.desc is None and reason in place.reason
    with pytest.warns(UserWarning, match=f"^dtype: int8 does not apply to LSTM 'rnn'.*{reason}"):
        InferenceSession(model, dtype="int8", sample=fed)


def test_functions_that_expand_without_bound_are_refused():
    model, _, _ = problem()
    for depth in range(15):
        calls = [helper.make_node(f"F{depth + 1}", ["a"], [name], domain="f") for name in "bcde"]
        function = helper.make_function("f", f"F{depth}", ["a"], ["b"], calls, model.opset_import)
        model.functions.append(function)
    model.graph.node.append(helper.make_node("F0", ["Z"], ["out"], domain="f"))
    with pytest.raises(ValueError, match="expected at most 200000 nodes"):
        InferenceSession(model)
