"""Tiny models of Transformers, as each of PyTorch's two exporters writes them."""

import io
import warnings

import torch
import transformers

LAYERS = 2
SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "num_hidden_layers": LAYERS,
}
TEXT = SIZES | {"vocab_size": 50, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
IMAGE = SIZES | {"image_size": 16, "patch_size": 4}

FAMILIES = {
    "bert": ("BertModel", TEXT),
    "roberta": ("RobertaModel", TEXT),
    "distilbert": ("DistilBertModel", TEXT | {"hidden_dim": 32}),
    "mpnet": ("MPNetModel", TEXT),
    "modernbert": (
        "ModernBertModel",
        TEXT | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    ),
    "vit": ("ViTModel", IMAGE),
    "clip": (
        "CLIPModel",
        {
            "text_config": TEXT | {"num_hidden_layers": 1},
            "vision_config": IMAGE | {"num_hidden_layers": 1},
        },
    ),
    "whisper": (
        "WhisperModel",
        {
            "d_model": 64,
            "encoder_attention_heads": 2,
            "decoder_attention_heads": 2,
            "encoder_layers": LAYERS,
            "decoder_layers": 0,
            "encoder_ffn_dim": 32,
            "num_mel_bins": 8,
            "max_source_positions": 20,
        },
    ),
    "t5": (
        "T5EncoderModel",
        {
            "d_model": 64,
            "d_kv": 32,
            "num_heads": 2,
            "d_ff": 32,
            "num_layers": LAYERS,
            "vocab_size": 50,
        },
    ),
    "llama": (
        "LlamaModel",
        TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False},
    ),
}


def inputs_of(family, batch, length):
    """The second sequence is padded on the right, and the third on the left."""
    torch.manual_seed(batch * length)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:2, length // 2 :] = 0
    mask[2:3, : length // 3] = 0
    text = {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}
    image = {"pixel_values": torch.randn(batch, 3, 16, 16)}
    sound = {"input_features": torch.randn(batch, 8, 40)}
    return {"vit": image, "clip": text | image, "whisper": sound}.get(family, text)


class Outputs(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        out = self.model(**dict(zip(self.names, inputs, strict=True)))
        parts = [out.get(f"{part}_model_output") for part in ("text", "vision")]
        return tuple(each.last_hidden_state for each in (parts if parts[0] else [out]))


def tiny_model(family, attention):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings, attn_implementation=attention))
    # The weights that a model starts with give nearly uniform attention, which hides mistakes.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model.encoder if family == "whisper" else model


def export(family, exporter, attention=None, opset=18):
    """Returns the bytes of a model whose batch and length may vary."""
    inputs = inputs_of(family, 3, 11)
    varying = {
        name: {0: "batch", 1: "length"} if value.ndim == 2 else {0: "batch"}
        for name, value in inputs.items()
    }
    model = Outputs(tiny_model(family, attention), list(inputs)).eval()
    arguments = (model, tuple(inputs.values()))
    common = {"input_names": list(inputs), "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            shapes = (tuple(varying.values()),)
            program = torch.onnx.export(*arguments, dynamic_shapes=shapes, verbose=False, **common)
            return program.model_proto.SerializeToString()
        file = io.BytesIO()
        torch.onnx.export(*arguments, file, dynamo=False, dynamic_axes=varying, **common)
        return file.getvalue()
