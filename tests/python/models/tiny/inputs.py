"""Guesses at the inputs of a model, from the names of its arguments."""

import inspect
import itertools

import torch

from .special_inputs import BATCH, INPUTS, LENGTH


def _field(config, part, *names, default):
    for each in (getattr(config, part, None), config):
        for name in names:
            if value := getattr(each, name, None):
                return value
    return default


def _images(config):
    size = _field(config, "vision_config", "image_size", default=64)
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _field(config, "vision_config", "num_channels", default=3)
    frames = _field(config, "vision_config", "num_frames", "frames_per_clip", default=2)
    yield torch.randn(BATCH, channels, *sides)
    yield torch.randn(BATCH, frames, channels, *sides)


def _spectra(config):
    names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size"
    bins = _field(config, "encoder_config", *names, "input_dim", "input_feat_size", default=80)
    yield torch.randn(BATCH, 48, bins)
    yield torch.randn(BATCH, bins, 48)
    yield torch.randn(BATCH, bins, 2 * getattr(config, "max_source_positions", 24))


def _patches(config):
    """Two images as one sequence of flattened patches, as Qwen2-VL's encoder takes them."""
    frames = getattr(config, "temporal_patch_size", 1)
    for shape in [(3 * frames * config.patch_size**2,), (3, config.patch_size, config.patch_size)]:
        yield torch.randn(32, *shape), torch.tensor([[1, 4, 4], [1, 4, 4]])


def guess_inputs(model):
    """Guesses at the model's inputs, the most complete first."""
    config, names = model.config, list(inspect.signature(model.forward).parameters)
    if config.model_type in INPUTS:
        yield INPUTS[config.model_type](config)
        return
    tokens = torch.randint(5, 25, (BATCH, LENGTH))
    if not model.can_generate():  # CLIP and its like pool at the token that ends the text.
        end = _field(config, "text_config", "eos_token_id", default=0)
        tokens[:, -1] = end if isinstance(end, int) and end > 25 else 25
    text = {"input_ids": tokens} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": tokens[:, :7].flip(1)} if "decoder_input_ids" in names else {}
    media = []
    if "grid_thw" in names:
        media = ({names[0]: x, "grid_thw": grid} for x, grid in _patches(config))
    elif image := next((name for name in names[:3] if name.startswith("pixel_values")), None):
        media = ({image: x} for x in _images(config))
    elif "input_features" in names:
        media = ({"input_features": x} for x in _spectra(config))
    elif "input_values" in names:
        media = ({"input_values": torch.randn(BATCH, *axes, 4000)} for axes in [(), (1,)])
    elif not text and "inputs_embeds" in names:
        media = [{"inputs_embeds": torch.randn(BATCH, LENGTH, config.hidden_size)}]
    # A model that generates text wants a token for each patch, so it gets only the text.
    only_text = [{}] if text else []
    order = (only_text, media) if model.can_generate() else (media, only_text)
    for each in itertools.chain(*order):
        yield text | decoder | each
