"""Builds a tiny random model of any Transformers model type, with inputs that it runs on."""

import copy
import importlib.util
from dataclasses import dataclass

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

from .configs import tiny_configs
from .inputs import guess_inputs

MOST_PARAMETERS = 30_000_000

_CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

# Eager attention is itself wrong in these types, so Transformers' default stands in for it.
_REFERENCES = {
    # They give BERT a boolean mask, which "eager" adds to the scores, and which then hides nothing.
    "grounding-dino": {"": "eager", "text_config": "sdpa"},
    "mm-grounding-dino": {"": "eager", "text_config": "sdpa"},
    # Without an attention_mask it makes no causal mask, so "eager" sees the later tokens.
    "moshi_depth": "sdpa",
    # They read the mask of "eager" as booleans, which hides every key and gives NaN.
    "nemotron3_5_asr": "sdpa",
    "nemotron_asr_streaming": "sdpa",
    "nemotron_asr_streaming_encoder": "sdpa",
}


class UnbuildableError(Exception):
    """No attempt gave a model that runs with eager attention."""


@dataclass
class Tiny:
    eager: torch.nn.Module
    config: hf.PreTrainedConfig
    inputs: dict

    def twin(self, implementation):
        model = _construct(type(self.eager), self.config, implementation)
        model.load_state_dict(self.eager.state_dict())
        return model


def _construct(model_class, config, implementation):
    total = 0

    def count(_module, _name, parameter):
        nonlocal total
        total += parameter.numel()
        if total > MOST_PARAMETERS:
            raise MemoryError("the model is not tiny")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = model_class._from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )
    return model.eval().requires_grad_(False)


def _randomize(model):
    """Initial weights are small and gates are often shut, which would hide a wrong mask."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point() or parameter.numel() == 0:
                continue
            if isinstance(module, torch.nn.Embedding):
                parameter.normal_(0, 0.5)
            elif parameter.squeeze().dim() > 1:
                stacked = parameter.dim() == 3 and not hasattr(module, "kernel_size")
                inputs = parameter.shape[-1] if stacked else parameter[0].numel()
                parameter.normal_(0, inputs**-0.5)
            elif not parameter.abs().max() > 0.1:
                parameter.normal_(0, 0.3)


def _named(mapping, kind):
    names = mapping.get(kind, ())
    names = [names] if isinstance(names, str) else names[:1]
    return [getattr(hf, name) for name in names if hasattr(hf, name)]


def _defined_for(config):
    """The auto classes do not know most parts of models, so this searches the model's file."""
    name = config.__module__.replace("configuration_", "modeling_")
    members = vars(importlib.import_module(name)) if importlib.util.find_spec(name) else {}
    classes = [each for each in members.values() if getattr(each, "config_class", None) is config]
    return [each for each in classes if each.forward is not torch.nn.Module.forward]


def model_classes(kind):
    """Returns the class that runs most of the model, and its decoder alone if that is another."""
    decoder = _named(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, kind)
    whole = (
        _named(_CLASSES, kind)
        or _named(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, kind)
        or _named(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, kind)
        or _named(auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, kind)
        or (decoder if kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES else [])
        or _named(auto.MODEL_MAPPING_NAMES, kind)
    )
    config = hf.CONFIG_MAPPING[kind]
    whole = whole or _defined_for(config)[-1:]
    return whole + [c for c in decoder if c not in whole and c.config_class is config]


def _attempts(kind, model_class):
    """Yields a model and inputs that it runs on, or the exception that an attempt raised."""
    for make in tiny_configs(kind):
        try:
            config = make()
            if model_class in _named(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, kind):
                config.is_decoder = True  # BERT and its like are encoders by default.
            model = _construct(model_class, config, _REFERENCES.get(kind, "eager"))
            _randomize(model)
            guesses = list(guess_inputs(model))
        except Exception as failure:
            yield failure
            continue
        if not guesses:
            raise UnbuildableError("its inputs are unknown")
        for inputs in guesses:
            try:
                model(**inputs)
            except Exception as failure:
                yield failure
            else:
                yield Tiny(model, config, inputs)


def build(kind, model_class):
    failures = []
    for attempt in _attempts(kind, model_class):
        if isinstance(attempt, Tiny):
            return attempt
        failures.append(f"{attempt!r:.150}")
    raise UnbuildableError(failures[0])
