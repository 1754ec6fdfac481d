"""A tiny random model of each type in Transformers equals eager attention, or is refused.

ALL_MODELS=1 runs every type, and prints the counts that docs/transformers.md quotes.
"""

import collections
import os

import pytest
import torch
import transformers as hf
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnc.torch
from attnc.torch._hf import loading
from tiny.models import UnbuildableError, build, model_classes
from tiny.runs import RUNS, difference, expected_results, run

TOLERANCE = 1e-4
CALLS, REFUSED = "equal, on attnc", "refused"
OWN, UNREACHED = "equal, and says that it never calls attnc", "equal, but reached no call"

# These rows cover each convention: its types, their verdict, and whether they have a cache.
PART = [
    ("gpt2 llama mistral qwen3_moe llava", CALLS, True),  # masks as for "sdpa"
    ("bert vit clip siglip2 qwen2_vl_vision modernbert", CALLS, False),
    ("bart t5 whisper", CALLS, True),  # cross-attention, and position biases
    ("gemma2 gpt_oss", CALLS, True),  # soft caps and sinks, which "sdpa" lacks
    ("inkling2_text", CALLS, True),  # a sink for each query
    ("deepseek_v32", CALLS, True),  # selected keys
    ("gemma4 gemma4_text", CALLS, True),  # shared keys, and dropped queries
    ("pegasus_x nllb-moe deepseek_v4", CALLS, True),  # masks as for "eager"
    ("splinter", CALLS, False),
    ("paligemma t5gemma2", CALLS, True),  # models that misread the lack of a mask
    ("aimv2 videoprism_text_model phi4_multimodal_vision blt_global_transformer", CALLS, False),
    ("gemma4_assistant", CALLS, False),
    ("sam", CALLS, False),  # a table of attention classes
    ("bloom led", OWN, True),  # attention code of their own
    ("mpnet longformer deberta-v2", OWN, False),
    ("git", UNREACHED, True),  # attnc only in the image encoder
    ("minimax_m3_vl_text", OWN, True),  # blocks of keys, for which it keeps "sdpa"
]
EXPECTED = {kind: rest for kinds, *rest in PART for kind in kinds.split()}
KINDS = sorted(hf.CONFIG_MAPPING.keys()) if os.environ.get("ALL_MODELS") else list(EXPECTED)

pytestmark = pytest.mark.filterwarnings("ignore")
attnc.torch.register_transformers()


@pytest.fixture(autouse=True)
def offline_inference(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some configs download.
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Holds the class of the layer behind each call to attnc."""
    layers, forward = [], ALL_ATTENTION_FUNCTIONS["attnc"]

    def recording(layer, *arguments, **options):
        layers.append(type(layer))
        return forward(layer, *arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "attnc", recording)
    return layers


@pytest.fixture(scope="module")
def counts(pytestconfig):
    counter = collections.Counter()
    yield counter
    if os.environ.get("ALL_MODELS"):
        with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
            print("", *(f"{count:5} {what}" for what, count in sorted(counter.items())), sep="\n")


def compare(tiny):
    """Returns the error of each run that eager attention can do, or attnc's refusal of it."""
    model, outcomes = tiny.twin("attnc"), {}
    for name, expected in expected_results(tiny).items():
        try:
            outcomes[name] = difference(run(name, model, tiny.inputs), expected)
        except NotImplementedError as refusal:
            outcomes[name] = str(refusal)
    return outcomes


@pytest.mark.parametrize("kind", KINDS)
def test_a_type_equals_eager_or_is_refused(kind, calls, counts, recwarn):
    loading._warn_once.cache_clear()
    tinies, reason = [], "it has no model class, or no floats among its results"
    for model_class in model_classes(kind):
        try:
            tinies.append(build(kind, model_class))
        except UnbuildableError as failure:
            reason = str(failure)
    outcomes = [pair for tiny in tinies for pair in compare(tiny).items()]
    if not outcomes and kind not in EXPECTED:
        counts["not built"] += 1
        pytest.skip(f"{kind}: {reason}")

    runs = {name for name, _ in outcomes}
    refusals = [each for _, each in outcomes if isinstance(each, str)]
    assert "plain" in runs
    assert not [(n, e) for n, e in outcomes if not isinstance(e, str) and not e < TOLERANCE]
    assert all(calls[-1].__name__ in message for message in refusals)
    warned = any("never calls attnc" in str(each.message) for each in recwarn)
    assert not (warned and calls)

    verdict = REFUSED if refusals else CALLS if calls else OWN if warned else UNREACHED
    counts.update([verdict, *(f"ran: {name}" for name in runs)])
    if kind in EXPECTED:
        expected_verdict, has_cache = EXPECTED[kind]
        assert verdict == expected_verdict
        assert not has_cache or {"cache", "cache, padded"} <= runs


def test_the_comparison_notices_masks_in_the_wrong_convention(monkeypatch):
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "attnc", sdpa_mask)
    outcomes = compare(build("bloom", hf.BloomForCausalLM))
    assert outcomes.keys() == RUNS.keys()
    assert min(outcomes.values()) > 100 * TOLERANCE
