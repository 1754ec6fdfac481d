"""The ways in which a tiny model is run, and the comparison of attnc's results with eager's."""

import copy
import functools
import inspect
from collections.abc import Mapping

import torch
from torch.nn.functional import pad
from transformers import GenerationMixin

from support import error

from .special_inputs import BATCH, LENGTH


def _require_argument(model, name):
    if name not in inspect.signature(model.forward).parameters:
        raise TypeError(f"the model takes no {name}")


def _padded(model, inputs, side):
    """Adds a mask that hides a third of the second sequence, or nothing if `side` is "neither"."""
    if side is None:
        return inputs
    _require_argument(model, "attention_mask")
    names = ("input_ids", "input_features", "input_values", "inputs_embeds", "flattened_patches")
    length = next(inputs[name] for name in names if name in inputs).shape[1]
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, : length // 3] = side == "neither"
    masks = {"attention_mask": mask if side == "left" else mask.flip(1)}
    if model.config.model_type == "diffusion_gemma":  # Its decoder reads the prompt's cache.
        canvas = inputs["decoder_input_ids"].shape[1]
        masks["decoder_attention_mask"] = pad(masks["attention_mask"], (0, canvas), value=1)
    return inputs | masks


def _tensors(output):
    if isinstance(output, Mapping):
        output = [value for name, value in output.items() if "attentions" not in name]
    if isinstance(output, list | tuple):
        return [tensor for each in output for tensor in _tensors(each)]
    return [output] if isinstance(output, torch.Tensor) and output.is_floating_point() else []


def _without_padding(tensor, side):
    """Padding that sees no key is zeros with attnc, as with "sdpa", and a mean with "eager".

    Models add, drop and merge positions, so this clears the whole half that has the padding.
    """
    has_positions = tensor.dim() > 2 or tensor.shape == (BATCH, LENGTH)
    if side not in ("left", "right") or not has_positions or len(tensor) != BATCH:
        return tensor
    tensor, half = tensor.clone(), tensor.shape[1] // 2
    tensor[1, slice(half) if side == "left" else slice(-half or None, None)] = 0
    return tensor


def _forward(model, inputs, side):
    outputs = _tensors(model(**_padded(model, inputs, side)))
    return [_without_padding(each, side) for each in outputs]


def _short(model, inputs):
    """Layers with a window get no mask either if the text is shorter than the window."""
    if "input_ids" not in inputs:
        raise TypeError("the model takes no text")
    texts = {name: each[:, -3:] for name, each in inputs.items() if name.endswith("input_ids")}
    return _tensors(model(**inputs | texts))


def _last_logits(model, inputs):
    """A model may drop the other queries before its last layers."""
    _require_argument(model, "logits_to_keep")
    return _tensors(model(**inputs, logits_to_keep=3))


def _in_steps(model, inputs, side):
    """Feeds a prompt, then several tokens at once, and then one, through the model's own cache."""
    if model.config.model_type == "diffusion_gemma":
        raise TypeError("the model decodes all tokens at once")
    inputs = _padded(model, inputs, side)
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    length = inputs[name].shape[1]
    results, cache = [], None
    for start, end in [(0, length - 4), (length - 4, length - 1), (length - 1, length)]:
        step = inputs | {name: inputs[name][:, start:end]}
        if name == "input_ids" and side is not None:
            step["attention_mask"] = inputs["attention_mask"][:, :end]
        output = model(**step, cache=cache, use_cache=True)
        if (cache := output.cache) is None:
            raise TypeError("the model has no cache")
        results.append(output[0][:, -3:])
    return results


def _generate(model, inputs, side, **options):
    if not isinstance(model, GenerationMixin) or type(model).__name__.endswith("CTC"):
        raise TypeError("the model has no cache to generate with")
    inputs = _padded(model, inputs, side)
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(**inputs, max_new_tokens=2, do_sample=False, num_beams=1, **options)
    return list(output.logits)


RUNS = {
    "plain": functools.partial(_forward, side=None),
    "mask of ones": functools.partial(_forward, side="neither"),
    "padded on the right": functools.partial(_forward, side="right"),
    "padded on the left": functools.partial(_forward, side="left"),
    "short": _short,
    "last logits": _last_logits,
    "cache": functools.partial(_in_steps, side=None),
    "cache, padded": functools.partial(_in_steps, side="left"),
    "static cache": functools.partial(_generate, side=None, cache_implementation="static"),
    "generation, padded": functools.partial(_generate, side="left"),
}


def run(name, model, inputs):
    torch.manual_seed(0)  # Some models sample even in evaluation.
    return RUNS[name](model, copy.deepcopy(inputs))  # BLIP writes to its inputs.


def expected_results(tiny):
    """Eager attention's results, for the runs that the model can do."""
    results = {}
    for name in RUNS:
        try:
            tensors = run(name, tiny.eager, tiny.inputs)
        except Exception:
            continue
        if any(map(_informative, tensors)):
            results[name] = tensors
    return results


def _informative(tensor):
    return not tensor.isnan().any() and bool(_finite(tensor).any())


def _finite(tensor):
    """Some models hide entries of their outputs with huge values, which would hide the rest."""
    return tensor.where(~(tensor.abs() > 1e30), 0)


def difference(actual, expected):
    """The largest relative error of any output, or NaN."""
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if _informative(e)]
    return torch.tensor([error(_finite(a), _finite(e)) for a, e in pairs]).max().item()
