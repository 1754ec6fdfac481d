"""Models as PyTorch's exporters write them, and as a hub has them."""

import functools

import numpy as np
import pytest

import attnc.onnxruntime
from exported import FAMILIES, LAYERS, export, inputs_of
from graphs import assert_same, check, mutated, ours, padding, theirs

EXPORTERS = ["torchscript", pytest.param("dynamo", marks=pytest.mark.exporters)]
cached_export = functools.cache(export)


def feeds_of(family, batch, length):
    return {name: x.numpy() for name, x in inputs_of(family, batch, length).items()}


def layers_of(family, exporter):
    """The layer takes no rotary embedding. TorchScript's T5 makes its bias from a key's shape."""
    if family in ("modernbert", "llama"):
        return 0
    return LAYERS - ((family, exporter) == ("t5", "torchscript"))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_attention_of_a_family_is_taken(family, exporter):
    # PyTorch's exporter fails on T5 with its default attention.
    model = cached_export(
        family, exporter, "eager" if (family, exporter) == ("t5", "dynamo") else None
    )
    check(model, feeds_of(family, 3, 41), LAYERS, layers_of(family, exporter), 1e-4)
    feeds = feeds_of(family, 1, 2)
    assert_same(ours(model, feeds), theirs(model, feeds), 1e-4)


@pytest.mark.parametrize("family", ["bert", "llama", "whisper"])
def test_eager_attention_in_an_early_opset(family):
    model = export(family, "torchscript", "eager", opset=14)
    check(model, feeds_of(family, 3, 41), LAYERS, layers_of(family, "torchscript"), 1e-4)


@pytest.mark.exporters
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_exporters_own_attention_operator(family):
    model = export(family, "dynamo", opset=23)
    # ONNX Runtime's RotaryEmbedding refuses this export for a batch of more than one.
    feeds = feeds_of(family, 1 if family == "llama" else 3, 41)
    check(model, feeds, LAYERS, layers_of(family, "dynamo"), 1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "family", ["bert", "mpnet", pytest.param("llama", marks=pytest.mark.exporters)]
)
def test_a_changed_graph_is_right_or_left(family, exporter):
    model = cached_export(family, exporter, None)
    taken = []
    # With extents that equal the heads or their dimension, more of the changes still run.
    for seed, length in enumerate([32, 2, 16] * 9):
        changed, feeds = mutated(model, seed), feeds_of(family, 2, length)
        try:
            expected = theirs(changed, feeds)
        except Exception:
            continue
        assert_same(ours(changed, feeds), expected, 1e-3)
        taken.append(len(attnc.onnxruntime.inspect(changed).fused))
    assert len(taken) >= 10
    assert set(taken) == {LAYERS - 1, LAYERS}


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_from_the_hub(file, download):
    path = f"{download('Xenova/all-MiniLM-L6-v2', f'onnx/{file}')}/onnx/{file}"
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 40))
    mask = padding([40, 17, 3], 40).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    if file == "model.onnx":
        check(path, feeds, fused=6, layers=6, tolerance=1e-4)
    else:
        # Quantising magnifies any change of rounding.
        check(path, feeds, fused=6, layers=0, tolerance=0.3)
