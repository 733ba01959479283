"""Swapped models of transformers compute what they did, on our kernels."""

import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from rnnprims.torch import dispatch, matrix, projection, restore_modules, swap_modules
from tests.support.state_space import assert_agree

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENDING = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
CONFIGS = {
    "Mamba": {"state_size": 5},
    "Jamba": ATTENDING | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "Mamba2": {
        "state_size": 5, "num_heads": 4, "head_dim": 12, "n_groups": 2, "chunk_size": 4,
        "time_step_limit": (0.005, 0.5),
    },
    "Bamba": ATTENDING | {"mamba_n_heads": 4, "mamba_d_state": 5, "attn_layer_indices": [1]},
    "Qwen3_5Text": ATTENDING | {
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 5, "linear_value_head_dim": 12,
    },
}  # fmt: skip
TOKENS = torch.randint(3, 50, (3, 13), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(13) >= torch.tensor([[0], [4], [11]])).long()


def new_model(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SMALL, **CONFIGS[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture
def calls(monkeypatch):
    """The steps of each call of our kernels."""
    found, forward = [], matrix._forward
    monkeypatch.setattr(matrix, "_forward", lambda c, g: found.append(c.sizes.t) or forward(c, g))
    return found


@pytest.mark.parametrize("family", CONFIGS)
def test_it_generates_the_same_tokens_from_padded_prompts(family, calls):
    def generated(model):
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
        result = model.generate(
            TOKENS, attention_mask=MASK, output_logits=True, return_dict_in_generate=True, **options
        )
        return result.sequences, torch.stack(result.logits)

    model = new_model(family)
    swapped = swap_modules(copy.deepcopy(model))
    expected = generated(model)
    assert not calls
    found = generated(swapped)
    assert 13 in calls and found[0].equal(expected[0])
    assert_agree(found, expected)


@pytest.mark.parametrize("family", ["Mamba", "Mamba2", "Qwen3_5Text"])
def test_it_trains_with_the_same_gradients(family, calls):
    def slopes(model):
        loss = model(TOKENS, attention_mask=MASK, labels=TOKENS, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, [*model.parameters()])

    model = new_model(family).train()
    expected = slopes(model)
    assert_agree(slopes(swap_modules(model)), expected)
    assert calls


def test_gradients_flow_through_a_prompt_that_follows_a_cache():
    def slopes(model):
        with torch.no_grad():
            cache = model(TOKENS[:, :5], use_cache=True).cache
        loss = model(TOKENS[:, 5:], cache=cache, labels=TOKENS[:, 5:], use_cache=True).loss
        return loss, *torch.autograd.grad(loss, [*model.parameters()])

    expected = slopes(model := new_model("Mamba2"))
    assert_agree(slopes(swap_modules(model)), expected)


def test_a_16_bit_model_is_as_close_to_float32_as_it_was():
    model = new_model("Mamba2")
    with torch.no_grad():
        exact, theirs = model(TOKENS).logits, model.bfloat16()(TOKENS).logits
        ours = swap_modules(model)(TOKENS).logits
    assert ours.dtype is theirs.dtype and (ours - exact).norm() < 1.2 * (theirs - exact).norm()


@torch.no_grad()
def test_copies_stay_swapped_a_checkpoint_is_standard_and_restoring_undoes_it(tmp_path, calls):
    expected = (model := new_model("Mamba"))(TOKENS).logits
    swap_modules(swap_modules(model)).save_pretrained(tmp_path)
    stored = pickle.dumps(model)
    assert b"rnnprims.torch" not in stored
    for each in copy.deepcopy(model), pickle.loads(stored), model:
        assert_agree([each(TOKENS).logits], [expected])
        assert calls
        calls.clear()
        assert restore_modules(each)(TOKENS).logits.equal(expected) and not calls
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded(TOKENS).logits.equal(expected) and not calls


@pytest.fixture
def runs(monkeypatch):
    """Of projections on our GEMM, which any CPU and any size then get."""
    found, run = [], dispatch.run
    monkeypatch.setattr(projection, "_outruns_blas", lambda: True)
    monkeypatch.setattr(projection, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(dispatch, "run", lambda *given: found.append(1) or run(*given))
    return found


@torch.no_grad()
def test_a_long_prompts_projections_may_run_on_our_gemm(runs):
    model, tokens = new_model("Mamba2"), TOKENS.repeat(1, 3)
    model.backbone.layers[0].mixer.out_proj.bias = torch.nn.Parameter(torch.randn(24))
    expected = model(tokens).logits
    for each in pickle.loads(pickle.dumps(swap_modules(model))), copy.deepcopy(model), model:
        assert_agree([each(tokens).logits], [expected])
        assert restore_modules(each)(tokens).logits.equal(expected)
    assert len(runs) == 3 * 4


@pytest.mark.parametrize("fixed", [None, "weight", "bias"])
def test_a_projection_has_a_linear_layers_derivatives(runs, fixed):
    theirs, x = torch.nn.Linear(21, 37), torch.randn(40, 2, 21, requires_grad=True)
    projection.swap_projection(ours := copy.deepcopy(theirs))

    def derivatives(layer):
        given = [x, *(p.requires_grad_(name != fixed) for name, p in layer.named_parameters())]
        leaves, y = [each for each in given if each.requires_grad], layer(x.transpose(0, 1)).tanh_()
        slopes = torch.ones(2, *y.shape).cumsum(0)
        batched = torch.autograd.grad(y, leaves, slopes, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sum(), leaves, create_graph=True)
        return [y, *batched, *first, *torch.autograd.grad(first[0].square().sum(), leaves)]

    assert_agree(derivatives(ours), derivatives(theirs))
    assert len(runs) >= 2


@torch.no_grad()
def test_a_projection_still_does_all_that_a_linear_layer_does(runs):
    class Negated(torch.nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    layer = swap_modules(new_model("Mamba2")).backbone.layers[0].mixer.in_proj
    y = (x := torch.randn(2, 40, 24)) @ layer.weight.T
    assert_agree([layer(input=x)], [y])
    shapes = [{1: torch.export.Dim("T", max=99)}]
    exported = torch.export.export(torch.nn.Sequential(layer), (x,), dynamic_shapes=shapes)
    assert_agree([exported.module()(x[:, :3])], [y[:, :3]])
    replica = layer._replicate_for_data_parallel()  # and nn.DataParallel then sets its weights
    replica.weight, replica.bias = 2 * layer.weight, None
    assert_agree([replica(x)], [2 * y])
    layer.__class__ = Negated
    assert_agree([layer(x)], [-y])
    layer.__class__, layer.weight = torch.nn.Linear, torch.nn.Parameter(layer.weight.to_sparse())
    assert_agree([layer(x[:1])], [y[:1]])
    assert len(runs) == 1


@torch.no_grad()
def test_a_dropped_mixer_frees_its_weights_without_the_garbage_collector(runs):
    mixers = [swap_modules(copy.deepcopy(new_model("Mamba2").backbone.layers[0].mixer))]
    mixers += copy.deepcopy(mixers[0]), pickle.loads(pickle.dumps(mixers[0]))
    gc.disable()
    try:
        assert all(mixer(torch.randn(1, 40, 24)).isfinite().all() for mixer in mixers)
        weights = [weakref.ref(weight) for mixer in mixers for weight in mixer.parameters()]
        mixers.clear()
        assert len(runs) == 3 * 2 and all(weight() is None for weight in weights)
    finally:
        gc.enable()


@torch.no_grad()
def test_a_shallow_copy_of_a_projection_runs_on_its_own_weights(runs):
    layer, x = torch.nn.Linear(21, 37), torch.randn(2, 40, 21)
    projection.swap_projection(layer)
    layer = copy.copy(prune.l1_unstructured(layer, "weight", 0.5))
    expected = x @ (layer.weight_orig.neg_() * layer.weight_mask).T + layer.bias
    assert_agree([layer(x), copy.deepcopy(layer)(x)], [expected] * 2)
    assert len(runs) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.nn.Sequential])
def test_a_projection_can_be_scripted(runs, wrap):
    layer, x = torch.nn.Linear(21, 37), torch.randn(2, 40, 21)
    projection.swap_projection(layer)
    scripted = torch.jit.script(model := wrap(layer))
    layer.weight.data.neg_()
    assert_agree([scripted(x), model(x)], [x @ layer.weight.T + layer.bias] * 2)


def test_a_projection_keeps_no_weight_that_pruning_once_computed(runs):
    layer, x = prune.l1_unstructured(torch.nn.Linear(21, 37), "weight", 0.5), torch.randn(2, 40, 21)
    computed = weakref.ref(layer.weight)
    projection.swap_projection(layer)
    prune.remove(layer, "weight")
    assert computed() is None and copy.deepcopy(layer)(x).equal(layer(x))


def test_a_copy_of_a_projection_keeps_what_others_have_done_to_it(runs):
    layer, x = torch.nn.Linear(21, 37), torch.randn(2, 40, 21)
    projection.swap_projection(layer)
    normed = parametrizations.weight_norm(copy.deepcopy(layer))
    layer.forward = functools.partial(layer.forward, x)
    assert_agree([copy.deepcopy(layer)()], [copy.deepcopy(normed)(x)])
    forward = copy.deepcopy(normed).forward
    with pytest.raises(ReferenceError, match=r"forward: its nn\.Linear was dropped"):
        forward(x)


@torch.no_grad()
def test_packed_sequences_are_left_to_transformers():
    mixer = swap_modules(new_model("Mamba2")).backbone.layers[0].mixer
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        mixer(torch.randn(1, 4, 24), seq_idx=torch.tensor([[0, 0, 1, 1]]))


def left_alone(model, reason):
    with pytest.warns(UserWarning) as caught:
        swap_modules(model)
    *layers, whole = (str(each.message) for each in caught)
    assert layers and all("left as it is" in text and reason in text for text in layers)
    assert "nothing was swapped" in whole


def test_what_we_do_not_know_is_left_and_reported(monkeypatch, calls):
    left_alone(torch.nn.ParameterDict({"A_log": torch.ones(3)}), "not a layer of transformers")
    model = new_model("Mamba")
    with monkeypatch.context() as patch:
        patch.setattr("transformers.__version__", "6.0.0")
        left_alone(model, "transformers 6.0.0")
    for layer in model.backbone.layers:  # as `kernelize` does
        wrapper = layer.mixer._kernel_funcs["selective_scan_fn"]
        wrapper.forward = types.MethodType(type(wrapper).forward, wrapper)
    left_alone(model, "other kernels")
    model(TOKENS)
    assert not calls
    with pytest.raises(ValueError, match=r"^dtype: expected None"):
        swap_modules(new_model("Mamba"), frozen=True, dtype="int8")
