"""What happens when a model is given attn_implementation="attnc".

A model with attention code of its own may never call a registered function, and Transformers has
no hook for that. So two methods of PreTrainedModel are wrapped. They leave other models alone.
"""

import functools
import inspect
import warnings
from typing import Any

from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from . import batching
from .classes import calls_interface, has_own_sdpa, namespaces
from .masks import forget_conventions

NAMES: dict[str, object] = {}
"""Those that attnc has been registered under, each with what registers it when it is unpickled."""


@functools.cache
def _prepare(model_class: type, implementation: str) -> None:
    forget_conventions()  # The new class may share a config with models that came before it.
    # SAM, GIT and others choose a layer's class from a table, by the implementation's name.
    for names in namespaces(model_class):
        for name, table in names.items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(implementation, table.get("sdpa", table["eager"]))


def _needs_sdpa(model: Any) -> bool:
    """Whether any name but "sdpa" would send it down a slower path, or one that attnc refuses."""
    config = model.config
    # Under another name, these layers pass blocks of keys in place of a mask.
    has_blocks = config.model_type == "minimax_m3_vl_text" and (
        "indexed_attention" in config.layer_types
    )
    return bool(model._supports_sdpa) and (has_blocks or has_own_sdpa(type(model)))


def _is_being_built_into_another(model: Any) -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
    return False


@functools.cache
def _warn_once(model_class: type, cause: str) -> None:
    warnings.warn(
        f"{model_class.__name__} never calls attnc from its own layers, as {cause}; "
        "they run as they do by default",
        stacklevel=2,
    )


def _warn_if_unused(model: Any) -> None:
    """A part, such as a convolutional backbone, says nothing: the whole model may call attnc."""
    layer_classes: set[type] = {type(layer) for layer in model.modules()}
    if not any(map(calls_interface, layer_classes)) and not _is_being_built_into_another(model):
        _warn_once(model.__class__, "none uses Transformers' attention interface")


def _rebuilt(_registration: object, make: Any, arguments: Any) -> Any:
    return make(*arguments)


def _reduce_config(config: Any, protocol: Any) -> Any:
    """A pickled model carries its implementation, for a process that has not registered it."""
    reduced: Any = super(PreTrainedConfig, config).__reduce_ex__(protocol)
    name = getattr(config, "_attn_implementation", None)
    if not isinstance(name, str) or name not in NAMES:
        return reduced
    return _rebuilt, (NAMES[name], *reduced[:2]), *reduced[2:]


@functools.cache
def _install() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **options: Any) -> Any:
        chosen = choose(model, *arguments, **options)
        if chosen in NAMES and _needs_sdpa(model):
            _warn_once(model.__class__, "they need attn_implementation='sdpa'")
            return "sdpa"
        if chosen in NAMES:
            _prepare(model.__class__, chosen)
            if next(model.children(), None) is not None:  # set_attn_implementation was called.
                _warn_if_unused(model)
        return chosen

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if model.config._attn_implementation in NAMES:
            _warn_if_unused(model)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.post_init = post_init
    PreTrainedConfig.__reduce_ex__ = _reduce_config
    batching.admit(NAMES)


def add_name(name: str, registration: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; it must be a string")
    if name not in NAMES and name != "attnc" and name in ("eager", *AttentionInterface()):
        raise ValueError(f"name is {name!r}, which is another implementation's; choose your own")
    # Transformers reads these as a request for its own kernels, or for some from its hub.
    if not name or any(word in name for word in ("flash", "sdpa", "flex", "paged", "/", "|")):
        raise ValueError(f"name is {name!r}, which Transformers would take for another's")
    NAMES[name] = registration
    _install()
