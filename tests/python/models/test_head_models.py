"""attnc.heads on Transformers models, and its report in a browser."""

import copy
import html
import json
import re
import sys
import types

import pytest
import tokenizers
import torch
import transformers as hf

import attnc.torch
from attnc import heads
from attnc.heads import __main__ as command
from support import error, run

SIZES = {"vocab_size": 99, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 1}
MODELS = {
    "gpt2": (hf.AutoModelForCausalLM, {}),
    "bert": (hf.AutoModelForMaskedLM, {}),
    "roberta": (hf.AutoModelForMaskedLM, {}),
    "llama": (hf.AutoModelForCausalLM, {"num_key_value_heads": 2}),
    "mistral": (hf.AutoModelForCausalLM, {"num_key_value_heads": 3, "sliding_window": 5}),
    "qwen2": (hf.AutoModelForCausalLM, {"num_key_value_heads": 2}),
}
TOKENS = torch.randint(4, 99, (1, 20), generator=torch.Generator().manual_seed(0))
SPECIAL = types.SimpleNamespace(cls_token_id=0, sep_token_id=2, mask_token_id=3)


def tiny(kind):
    torch.manual_seed(0)
    auto, extra = MODELS[kind]
    config = hf.AutoConfig.for_model(kind, **SIZES, **extra)
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Biases start at 0 and gains at 1, which would hide mistakes.
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


@pytest.fixture(params=MODELS)
def model(request):
    return tiny(request.param)


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_pruning_equals_gating_and_shrinks_the_model(model):
    whole = copy.deepcopy(model)
    gates = torch.ones(2, 6)
    for removed in ([(0, 1), (1, 3), (1, 4), (1, 5)], [(0, 0), (0, 5)]):
        before = size_of(model)
        heads.prune(model, removed)
        assert size_of(model) < before
        gates[tuple(zip(*removed, strict=True))] = 0
        with heads.gated(whole, gates):
            expected = whole(TOKENS).logits
        assert error(whole(TOKENS).logits, expected) > 0.01
        for implementation in ("sdpa", "eager"):
            model.set_attn_implementation(implementation)
            assert error(model(TOKENS).logits, expected) < 1e-5
    assert torch.equal(heads.induction_scores(model).isnan(), gates == 0)


def test_gates_follow_their_heads_through_pruning():
    model, gates = tiny("gpt2"), torch.ones(2, 6)
    gates[0, [0, 1, 2, 5]] = 0
    with heads.gated(model, gates):
        expected = model(TOKENS).logits
        with torch.inference_mode():
            heads.prune(model, [(0, 0), (0, 1), (0, 2)])
        assert error(model(TOKENS).logits, expected) < 1e-5
    assert not any(parameter.is_inference() for parameter in model.parameters())


def test_the_gates_of_a_copy_end_with_the_block():
    model = tiny("gpt2")
    with heads.gated(model, torch.eye(2, 6)):
        twin = copy.deepcopy(model)
        assert torch.equal(twin(TOKENS).logits, gated := model(TOKENS).logits)
    assert torch.equal(twin(TOKENS).logits, model(TOKENS).logits)
    assert error(twin(TOKENS).logits, gated) > 0.01


def test_patterns_and_statistics_match_eager_attention(model):
    p = torch.cat(model(TOKENS, output_attentions=True).attentions)
    assert error(heads.attention_patterns(model, TOKENS[0]), p) < 1e-5
    found = heads.head_statistics(model, TOKENS)
    gaps = (torch.arange(20)[:, None] - torch.arange(20)).abs()
    assert error(found["entropy"], torch.special.entr(p).sum(-1).mean(-1)) < 1e-5
    assert error(found["distance"], (p * gaps).sum(-1).mean(-1)) < 1e-5
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_importance_is_the_rise_in_loss(kind):
    model = tiny(kind)
    text = heads.Text.of(model, SPECIAL, TOKENS[0].tolist())
    inputs, targets = text.windows[0]
    own = (
        model(inputs[None], labels=targets[None])
        if kind == "bert"
        else model(TOKENS, labels=TOKENS)
    )
    assert heads.loss(model, text) == pytest.approx(own.loss.item(), 1e-5)
    importance = heads.ablation_importance(model, text)
    order = heads.pruning_order(importance)
    assert len(order) == 10
    sizes = [importance[head].abs() for head in order]
    assert sizes == sorted(sizes)
    curve = dict(heads.pruning_curve(model, text, order))
    assert curve[1] - curve[0] == pytest.approx(importance[order[0]].item(), abs=1e-5)
    heads.prune(model, order)
    assert heads.loss(model, text) == pytest.approx(curve[10], 1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_gradient_importance_is_the_slope_of_the_loss(kind):
    model = tiny(kind)
    heads.prune(model, [(1, 2)])
    text = heads.Text.of(model, SPECIAL, TOKENS[0].tolist())

    def loss_with(head, gate):
        gates = torch.ones(2, 6)
        gates[head] = gate
        with heads.gated(model, gates):
            return heads.loss(model, text)

    kept = [(layer, head) for layer in range(2) for head in range(6) if (layer, head) != (1, 2)]
    slopes = [abs(loss_with(head, 1.02) - loss_with(head, 0.98)) / 0.04 for head in kept]
    attnc.torch.register_transformers()
    model.set_attn_implementation("attnc")
    with torch.inference_mode():
        importance = heads.gradient_importance(model, text)
    assert importance[1, 2].isnan()
    assert error([importance[head] for head in kept], slopes) < 2e-3
    norms = heads.gradient_importance(model, text, normalize=True).nan_to_num().norm(dim=1)
    assert torch.allclose(norms, torch.ones(2))


def test_circuits_are_what_the_heads_compute():
    model = tiny("gpt2")
    block = model.transformer.h[1]
    for bias in (block.ln_1.bias, block.attn.c_attn.bias, block.attn.c_proj.bias):
        bias.zero_()
    c = heads.circuits(model)
    x = torch.randn(1, 7, 48)
    out, pattern = block.attn(block.ln_1(x))
    x = x[0] / x[0].std(1, correction=0, keepdim=True)
    assert error((x @ c.qk[1].dense() @ x.T / 8**0.5).softmax(-1), pattern[0]) < 1e-4
    assert error((pattern[0] @ x @ c.ov[1].dense()).sum(0), out[0]) < 1e-4
    assert c.norm_folded
    assert not heads.circuits(tiny("bert")).norm_folded


def test_factored_matrices_agree_with_dense_ones():
    c = heads.circuits(tiny("llama"))
    qk, ov = c.qk.dense(), c.ov.dense()
    assert error(c.qk.singular_values(), torch.linalg.svdvals(qk)[..., :8]) < 1e-5
    largest = torch.linalg.eigvals(ov).abs().sort().values[..., -8:]
    assert error(c.ov.eigenvalues().abs().sort().values, largest) < 1e-4
    assert error((c.ov[0] @ c.qk[1]).dense(), ov[0] @ qk[1]) < 1e-5
    for kind, reader in {"q": qk[1, 4], "k": qk[1, 4].T, "v": ov[1, 4]}.items():
        expected = (ov[0, 2] @ reader).norm() / ov[0, 2].norm() / reader.norm()
        assert c.composition(kind)[0, 2, 1, 4].item() == pytest.approx(expected.item(), 1e-4)
        assert not c.composition(kind)[1].any()


def test_gpt2s_known_heads(download):
    model = hf.AutoModelForCausalLM.from_pretrained(download("openai-community/gpt2"))

    def top(table, count):
        return {divmod(int(n), 12) for n in table.flatten().topk(count).indices}

    assert top(heads.induction_scores(model), 5) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert top(heads.previous_token_scores(model), 1) == {(4, 11)}


def test_bad_input_changes_nothing():
    model = tiny("gpt2")
    before = size_of(model)
    for bad, words in [
        ([(2, 0)], "a layer is 2"),
        ([(1, 6)], "a head is 6"),
        ([(0, 0)], "0.0 is listed twice"),
        ([(1, head) for head in range(6)], "in layer 1, that would prune every head"),
    ]:
        with pytest.raises(ValueError, match=words):
            heads.prune(model, [(0, 0), *bad])
    attention = model.transformer.h[1].attn
    attention.c_proj = torch.nn.Sequential(attention.c_proj)
    with pytest.raises(ValueError, match="a projection is a Sequential"):
        heads.prune(model, [(0, 0), (1, 0)])
    assert size_of(model) == before
    with pytest.raises(ValueError, match="token 99 is not among"):
        heads.head_statistics(model, [1, 99])
    for call, indices in ((heads.head_statistics, [1, True]), (heads.prune, [(0, True)])):
        with pytest.raises(TypeError, match="boolean"):
            call(model, indices)
    with pytest.raises(ValueError, match="the text is empty"):
        heads.Text.of(model, SPECIAL, [])
    with pytest.raises(ValueError, match="'t5' is not supported"):
        heads.induction_scores(types.SimpleNamespace(config=hf.T5Config()))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a, _: torch.nn.utils.weight_norm(a.o_proj), "weight is not a parameter"),
        (lambda a, _: torch.nn.utils.parametrizations.weight_norm(a.v_proj), "ParametrizedLinear"),
        (lambda a, _: a.q_proj.add_module("lora", torch.nn.Linear(2, 48)), "tensor lora.weight"),
        (lambda a, first: setattr(a, "k_proj", first.k_proj), "layer 1's too"),
    ],
)
def test_a_projection_that_cannot_shrink_changes_nothing(change, words):
    model = tiny("llama")
    change(model.model.layers[1].self_attn, model.model.layers[0].self_attn)
    before, expected = size_of(model), model(TOKENS).logits
    with pytest.raises(ValueError, match=words):
        heads.prune(model, [(0, 0), (1, 0)])
    assert size_of(model) == before
    assert torch.equal(model(TOKENS).logits, expected)


def test_pruning_keeps_each_bias_and_whether_it_trains():
    model, gates = tiny("qwen2"), torch.ones(2, 6)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias = None
    attention.v_proj.bias.requires_grad_()
    before = {name: p.requires_grad for name, p in model.named_parameters()}
    gates[0, :3] = 0
    with heads.gated(model, gates):
        expected = model(TOKENS).logits
    heads.prune(model, [(0, 0), (0, 1), (0, 2)])
    assert error(model(TOKENS).logits, expected) < 1e-5
    assert {name: p.requires_grad for name, p in model.named_parameters()} == before


WORDS = ["</script><b>", "<!--", "<img/src=x/onerror=alert(1)>", "{{data}}", '"&amp;', "日本"]

# Clicks a head, and leaves what the page then shows where --dump-dom will print it.
CLICK = """<script>
document.querySelector('#map button[title="1.4"]').click();
const all = selector => [...document.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  chosen: byId("chosen").textContent, tokens: all("#pattern th[scope]").map(e => e.textContent),
  weights: all("#pattern td").map(e => +e.title.split(": ").pop()),
  points: all("circle").length, injected: all("b, img").length});
</script>"""


def test_the_report_in_a_browser(tmp_path, monkeypatch):
    model = tiny("gpt2")
    model.save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    text, page = tmp_path / "text.txt", tmp_path / "report.html"
    arguments = ["heads", tmp_path / "model", "--text", text, "-o", page]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    for contents, message in [(b" \r\n", "is empty"), ("é".encode("utf-16"), "not UTF-8")]:
        text.write_bytes(contents)
        with pytest.raises(SystemExit, match=message):
            command.main()
    assert not page.exists()

    text.write_text("\ufeff" + " ".join(WORDS) + "\r\n" + " ".join(WORDS), "utf-8")
    (tmp_path / "link").symlink_to("model")
    for output in (text, tmp_path / "link" / "model.safetensors"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [*sys.argv[:-1], str(output)])
            with pytest.raises(SystemExit, match="would be lost"):
                command.main()
    page.write_text("an older report")
    command.main()
    assert not re.search("https?:", page.read_text("utf-8"))
    page.write_text(page.read_text("utf-8") + CLICK, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    dom = run(
        "chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri(), timeout=120
    )
    shown = json.loads(html.unescape(re.search("<body>(.*?)\\s*</body>", dom, re.DOTALL)[1]))
    assert (shown["chosen"], shown["tokens"], shown["injected"]) == ("Head 1.4", WORDS, 0)
    assert shown["points"] == 11
    expected = model(torch.arange(6)[None], output_attentions=True).attentions[1][0, 4]
    assert shown["weights"] == pytest.approx(expected.flatten().tolist(), abs=0.01)
