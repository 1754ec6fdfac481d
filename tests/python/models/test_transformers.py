"""What attn_implementation="attnc" does with a model's arguments and masks, and what it says."""

import copy
import importlib
import pickle
import sys
import warnings

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import build_selection_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnc.torch
from attnc.torch._hf.fallback import _warn_once
from support import BUILD, error, qkv, reference, run
from tiny.models import build, model_classes

attnc.torch.register_transformers()
forward = ALL_ATTENTION_FUNCTIONS["attnc"]
Q, K, V = map(torch.from_numpy, qkv(queries=9, keys=9, dim=16))
CAUSAL = torch.ones(9, 9, dtype=torch.bool).tril()


@pytest.fixture(autouse=True)
def quiet_inference():
    """Any warning of attnc's that a test does not expect is an error."""
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*attnc")
        yield


def tiny(kind):
    return build(kind, model_classes(kind)[0])


def attend(layer, mask=None, **extras):
    return forward(layer, Q, K, V, mask, **extras)[0].transpose(1, 2)


def eager_attention_forward(module, query, key, value, attention_mask, gate=None, **kwargs):
    return gate * kwargs["damping"] * value, None


@pytest.fixture
def layer():
    """A layer of a new class, about which attnc has said nothing yet."""

    class GatedAttention(torch.nn.Module):
        config = hf.LlamaConfig()

        def forward(self):
            return ALL_ATTENTION_FUNCTIONS.get_interface("attnc", eager_attention_forward)

    return GatedAttention()


@pytest.mark.parametrize("name", ["gate", "damping", "head_mask", "block_indices", "block_table"])
def test_an_argument_that_changes_the_result_is_refused(layer, name):
    message = f"the '{name}' argument of GatedAttention .model type 'llama'"
    with pytest.raises(NotImplementedError, match=message):
        attend(layer, CAUSAL, **{name: torch.ones(4)})
    assert error(attend(layer, **{name: None}), reference(Q, K, V, visible=CAUSAL)) < 1e-5


def test_an_unknown_argument_is_warned_about_once(layer):
    with pytest.warns(UserWarning, match="'flavour' that GatedAttention passes"):
        first = attend(layer, flavour=1)
    assert torch.equal(first, attend(layer, flavour=2))
    assert torch.equal(first, attend(layer, use_cache=True, position_ids=torch.arange(9)))


@pytest.mark.parametrize("mask", [None, CAUSAL, CAUSAL.float().log()])
@pytest.mark.parametrize(
    ("name", "shape"), [("s_aux", [4]), ("sinks", [4]), ("sinks", [2, 4, 9, 1])]
)
def test_sinks_take_a_share_of_the_weight(layer, name, shape, mask):
    sinks = torch.randn(shape)
    column = sinks.view(4, 1, 1).expand(2, 4, 9, 1) if len(shape) == 1 else sinks
    scores = (Q @ K.repeat_interleave(2, 1).mT / 4).masked_fill(~CAUSAL, -torch.inf)
    expected = torch.cat([scores, column], 3).softmax(3)[..., :-1]
    out, weights = forward(layer, Q, K, V, mask, output_attentions=True, **{name: sinks})
    assert error(weights, expected) < 1e-5
    assert error(out.transpose(1, 2), expected @ V.repeat_interleave(2, 1)) < 1e-5


def test_sinks_that_have_no_clear_meaning_are_refused(layer):
    with pytest.raises(NotImplementedError, match=r"shape \[2, 4\] for the 'sinks'"):
        attend(layer, sinks=torch.ones(2, 4))
    with pytest.raises(NotImplementedError, match="both the 'sinks' and the 's_aux'"):
        attend(layer, sinks=torch.ones(4), s_aux=torch.ones(4))


def test_dropout_needs_a_layer_in_training(layer):
    assert not torch.equal(attend(layer, dropout=0.5), attend(layer))
    assert torch.equal(attend(layer.eval(), dropout=0.5), attend(layer))


class Masks(TorchDispatchMode):
    """Records the mask of each call that reaches the kernels."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() == "attnc::attention":
            names = (each.name for each in operator._schema.arguments)
            self.seen.append(dict(zip(names, args, strict=False)).get("mask"))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "gpt_oss", "gemma4_text", "bert"])
def test_a_model_without_padding_gets_no_dense_mask(kind):
    model = tiny(kind).twin("attnc")
    with Masks() as masks:
        model(torch.arange(5, 9)[None], attention_mask=torch.ones(1, 4))
    assert masks.seen == [None] * model.config.num_hidden_layers


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "splinter"])
def test_a_model_compiles_into_one_graph(kind):
    built = tiny(kind)
    compiled = torch.compile(built.twin("attnc"), backend="eager", fullgraph=True)
    assert error(compiled(**built.inputs)[0], built.eager(**built.inputs)[0]) < 1e-4


def test_a_model_that_never_calls_attnc_says_so_once():
    class Embedder(hf.MPNetModel):
        pass

    built = build("mpnet", Embedder)
    with pytest.warns(UserWarning, match="Embedder never calls attnc") as said:
        built.twin("attnc")
    assert len(said) == 1
    built.twin("attnc")(**built.inputs)


@pytest.mark.parametrize("kind", ["sam_vision_model", "sam_hq_vision_model", "data2vec-vision"])
def test_a_table_of_classes_gives_the_one_for_sdpa(kind):
    warnings.filterwarnings("ignore", ".*never calls attnc")
    built = tiny(kind)
    ours, sdpa, eager = (
        [type(each) for each in built.twin(name).modules()] for name in ("attnc", "sdpa", "eager")
    )
    assert ours == sdpa != eager


OWN_CODE = """
import torch, transformers

class OwnAttention(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.is_fused = config._attn_implementation in ("sdpa", "flash_attention_2")

class OwnModel(transformers.PreTrainedModel):
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.attention = OwnAttention(config)
        self.post_init()
"""


def test_code_that_looks_for_sdpa_by_name_keeps_it(tmp_path, monkeypatch):
    (tmp_path / "modeling_own.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    model_class = importlib.import_module("modeling_own").OwnModel
    with pytest.warns(UserWarning, match="OwnModel never calls attnc.*'sdpa'"):
        model = model_class(hf.PreTrainedConfig(attn_implementation="attnc"))
    assert model.attention.is_fused


def test_a_part_that_never_calls_attnc_says_nothing():
    built = tiny("detr")
    assert error(built.twin("attnc")(**built.inputs)[0], built.eager(**built.inputs)[0]) < 1e-4


def test_a_model_may_switch_to_attnc():
    built = tiny("pegasus_x")
    model = built.twin("eager")
    model.set_attn_implementation("attnc")
    with Masks() as masks:
        assert error(model(**built.inputs)[0], built.eager(**built.inputs)[0]) < 1e-4
    assert masks.seen


def test_cross_attention_without_a_mask_sees_the_whole_image():
    built = tiny("mllama_text_model")
    inputs = built.inputs | {"cross_attention_states": torch.randn(2, 20, 64)}
    plain, expected = built.eager(**built.inputs)[0], built.eager(**inputs)[0]
    assert error(plain, expected) > 1e-2
    assert error(built.twin("attnc")(**inputs)[0], expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"is_causal": False}, {"position_ids": torch.arange(12)[None] % 5, "use_cache": False}],
    ids=["bidirectional", "packed"],
)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_call_may_change_the_mask(kind, options):
    built = tiny(kind)
    expected = built.eager(**built.inputs, **options)[0]
    assert error(built.eager(**built.inputs)[0], expected) > 1e-2
    assert error(built.twin("attnc")(**built.inputs, **options)[0], expected) < 1e-4


@pytest.mark.parametrize("mask", [None, CAUSAL, CAUSAL.float().log()])
@pytest.mark.parametrize("shape", [(2, 9, 5), (2, 2, 9, 5), (1, 4, 9, 5)])
@pytest.mark.parametrize("trains", [False, True])
def test_indices_choose_the_keys(layer, shape, mask, trains):
    indices = torch.randint(-2, 11, shape)
    selected = build_selection_mask(indices, 9).reshape(shape[0], -1, 9, 9)
    visible = selected.repeat_interleave(4 // selected.shape[1], 1) & CAUSAL
    with torch.set_grad_enabled(trains):
        query = Q.clone().requires_grad_(trains)
        out = forward(layer, query, K, V, mask, indices=indices)[0].transpose(1, 2)
        assert error(out, reference(Q, K, V, visible=visible)) < 1e-5
        if trains:
            assert torch.autograd.grad(out.sum(), query)[0].any()


def test_the_values_of_keys_that_are_not_chosen_are_not_read(layer):
    poisoned = V.index_fill(2, torch.tensor([1]), torch.nan)
    indices = torch.tensor([0, 2]).expand(2, 9, 2)
    assert forward(layer, Q, K, poisoned, None, indices=indices)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching_generates_what_eager_does(kind):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    sizes |= {"sliding_window": 8} if kind != "llama" else {}
    sizes |= {"num_local_experts": 2, "num_experts_per_tok": 1} if kind == "gpt_oss" else {}
    config = hf.AutoConfig.for_model(kind, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    prompts = [torch.randint(1, 99, [length]).tolist() for length in (3, 40, 21, 1)]
    generation = hf.GenerationConfig(
        max_new_tokens=12, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    expected = [
        model.generate(torch.tensor([p]), generation)[0, len(p) :].tolist() for p in prompts
    ]

    model.set_attn_implementation("attnc")
    # So few tokens in a step cut a prompt into pieces, which run beside other requests' decode.
    batching = hf.ContinuousBatchingConfig(num_blocks=64, page_size=16, max_batch_tokens=24)
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching)
    assert [each.generated_tokens for each in results.values()] == expected
    assert model.config._attn_implementation == "attnc"


@pytest.fixture
def left_to_pytorch():
    _warn_once.cache_clear()
    return lambda reason: pytest.warns(UserWarning, match=f"attnc leaves these calls .*: {reason}")


@pytest.mark.parametrize("kind", ["llama", "bert", "gemma2", "t5"])
def test_a_model_in_float64_runs_on_pytorch(kind, left_to_pytorch):
    built = tiny(kind)
    with left_to_pytorch("float64") as said:
        out = built.twin("attnc").double()(**built.inputs)[0]
    assert len(said) == 1
    # Eager attention takes its softmax in float32.
    assert error(out, built.twin("eager").double()(**built.inputs)[0]) < 1e-5


@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"position_bias": torch.linspace(-2, 2, 324).view(4, 9, 9)},
        {"softcap": 1.5, "output_attentions": True},
        {"s_aux": torch.arange(4.0)},
        {"sinks": torch.linspace(-2, 2, 72).view(2, 4, 9, 1), "output_attentions": True},
        {"indices": torch.arange(54).view(2, 9, 3) % 7},
        {
            "write_index": [],
            "cu_seq_lens_q": torch.tensor([0, 2, 9]),
            "cu_seq_lens_k": torch.tensor([0, 5, 12]),
        },
    ],
)
def test_pytorch_applies_each_argument_to_a_wide_head(layer, extras, left_to_pytorch):
    q, k, v = Q, K, V
    if "write_index" in extras:
        layer.config = hf.MistralConfig(sliding_window=4)
        q, k, v = map(torch.from_numpy, qkv(batch=1, queries=9, keys=12, dim=16))
    expected = forward(layer, q, k, v, None, scaling=0.3, **extras)
    wide = (torch.nn.functional.pad(x, (0, 600)) for x in (q, k))
    with left_to_pytorch("head dimension over 576"):
        results = forward(layer, *wide, v, None, scaling=0.3, **extras)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours is theirs is None or error(ours, theirs) < 1e-5


def test_forward_mode_runs_on_pytorch(layer, left_to_pytorch):
    def plain(q):
        scores = (q @ K.repeat_interleave(2, 1).mT / 4).masked_fill(~CAUSAL, -torch.inf)
        return (scores.softmax(3) @ V.repeat_interleave(2, 1)).transpose(1, 2)

    with left_to_pytorch("forward mode"):
        ours = torch.func.jvp(lambda q: forward(layer, q, K, V, None)[0], (Q,), (Q.cos(),))
    assert error(ours[1], torch.func.jvp(plain, (Q,), (Q.cos(),))[1]) < 1e-5


WORKER = """
import pickle, sys, torch
with open(sys.argv[1], "rb") as file:
    for model, ids, expected in pickle.load(file):
        assert torch.equal(model(ids)[0], expected)
"""


def test_a_pickled_model_runs_in_a_process_that_has_not_imported_attnc(tmp_path):
    attnc.torch.register_transformers("narrow", arithmetic="i16")
    built, ids = tiny("llama"), torch.arange(5, 45)[None]
    models = [copy.deepcopy(built.twin(name)) for name in ("attnc", "narrow")]
    runs = [(model, ids, model(ids)[0]) for model in models]
    assert not torch.equal(runs[0][2], runs[1][2])
    (tmp_path / "models").write_bytes(pickle.dumps(runs))
    run(
        sys.executable, "-c", WORKER, tmp_path / "models", env={"PYTHONPATH": str(BUILD / "python")}
    )
    assert b"attnc" not in pickle.dumps(built.eager.config)
