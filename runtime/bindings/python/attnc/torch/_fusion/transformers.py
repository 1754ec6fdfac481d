"""The attention modules of Transformers, which the reader's table of families describes."""

import inspect
import re
import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _native
from ..._layers.config import Fields
from ..._layers.layer import Layer
from .._hf.arguments import CHANGE_ATTENTION
from .cache import Slot
from .calls import Call, Options
from .fusion import Arguments, Fusion, Recipe
from .masks import DeclinedError, window_of
from .weights import Tensors

_IMPLEMENTATIONS = ("attnc", "eager", "sdpa")

# The families' words for each argument. One module uses the first that its signature has.
_WORDS = {
    "mask": ("attention_mask", "mask"),
    "context_mask": ("encoder_attention_mask", "attention_mask", "mask"),
    "context": ("key_value_states", "encoder_hidden_states"),
    "cache": ("cache", "layer_past", "past_key_values"),
}
_READ = frozenset(
    [
        *(word for words in _WORDS.values() for word in words),
        *(
            "hidden_states",
            "output_attentions",
            "position_embeddings",
            "shared_kv_states",
            "kwargs",
        ),
    ]
)


def _split(outline: Any, roles: list[str], tensor: Tensor, width: int) -> list[Tensor]:
    """The rows of each role, where one projection makes several. `width` is the queries'."""
    if outline.by_head and len(roles) > 1:
        return list(tensor.unflatten(0, (-1, len(roles), outline.fields["head_dim"])).unbind(1))
    if roles[0] != "q" or len(roles) == 1:
        return list(tensor.chunk(len(roles)))
    return [tensor[:width], *tensor[width:].chunk(len(roles) - 1)]


def _views(outline: Any, parameters: Tensors) -> Tensors:
    upright = {n: p.t() if outline.transposed else p for n, p in parameters.items()}
    width = upright[f"{outline.out}.weight"].shape[1]
    views: Tensors = {}
    for projection, roles in outline.roles.items():
        for kind in ("weight", "bias"):
            if (tensor := upright.get(f"{projection}.{kind}")) is not None:
                parts = zip(roles, _split(outline, roles, tensor, width), strict=True)
                views |= {f"{role}_{kind}": part for role, part in parts}
    if outline.values_are_keys:
        views |= {f"v{name[1:]}": view for name, view in views.items() if name.startswith("k_")}
    return views


class TransformersFusion(Fusion):
    def __init__(self, options: Options, module: Any, config: Any, outline: Any) -> None:
        super().__init__(options)
        self.config = config
        self.outline = types.SimpleNamespace(**outline, roles={})
        for role, projection in (outline["inputs"] | {"proj": outline["out"]}).items():
            if projection:
                self.outline.roles.setdefault(projection, []).append(role)
        self.cross = "cross" in outline["fields"]
        self.pairs = outline["fields"].get("rotary_dim", 0) // 2
        self.angle_width = 0
        """How many columns the module's cosines have."""
        self.takes = list(inspect.signature(module.forward).parameters)
        self.unread = sorted(
            (CHANGE_ATTENTION | {*self.takes}) - _READ - ({"position_bias"} & {*self.takes})
        )
        """The arguments that may change its result, and that the layer cannot take."""
        self.words = {
            argument: next((word for word in words if word in self.takes), "")
            for argument, words in _WORDS.items()
        }
        self.mask_word = self.words["context_mask" if self.cross else "mask"]
        # BERT's module goes on to the residual sum and the norm beside its output projection.
        self.is_nested = "." in outline["out"]
        # T5's first layer computes the bias, and each layer returns it for the next.
        self.hands_on_bias = hasattr(module, "compute_bias")

    def recipe(self, _module: Any) -> Recipe:
        o = self.outline
        names = [f"{each}.{kind}" for each in o.roles for kind in ("weight", "bias")]
        names += filter(None, [*o.gains.values(), o.sinks])
        return Recipe(list(o.roles), names, partial(_views, o))

    def settings(self, _module: Any, parameters: Tensors) -> tuple[Fields, Fields]:
        o = self.outline
        lists = {n: parameters[at].float() + o.gain_offset for n, at in o.gains.items() if at}
        if o.sinks:
            lists["sinks"] = parameters[o.sinks].float()
        if o.normalises_values:
            lists["v_norm"] = torch.ones(o.fields["head_dim"])
        return o.fields, lists

    def examples(self, module: Any, layer: Layer, x: Tensor) -> Iterator[Arguments]:
        length, left = x.shape[1], window_of(layer)[0]
        visible = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
        visible = visible.triu(-left) if left >= 0 else visible
        kwargs: Fields = {self.mask_word: x.new_zeros(visible.shape).where(visible, -torch.inf)}
        if self.cross:
            kwargs[self.words["context"]] = x.flip(2)
        elif "position_bias" in self.takes:
            kwargs["position_bias"] = x[None, :1, :, :1].mT.sin().expand(visible.shape)
        required: Fields = {"position_embeddings": None, "shared_kv_states": {}}
        kwargs |= {name: value for name, value in required.items() if name in self.takes}
        angles = torch.arange(length * self.pairs, dtype=x.dtype).view(1, length, self.pairs)
        # Most families have each angle twice, and some once.
        for table in (angles.tile(2), angles):
            self.angle_width = table.shape[2]
            if self.pairs:
                kwargs["position_embeddings"] = table.cos(), table.sin()
            yield (x,), kwargs

    def read(self, module: Any, *args: Any, **kwargs: Any) -> Call:
        given = dict(zip(self.takes, args, strict=False), **kwargs)
        implementation = self.config._attn_implementation
        self._require_understood(implementation, given)
        x, mask = given["hidden_states"], given.get(self.mask_word)
        if x.dim() != 3 or not (mask is None or (isinstance(mask, Tensor) and mask.dim() == 4)):
            raise DeclinedError("its input or its mask has an unusual form")
        cache = given.get(self.words["cache"], given.get("past_key_values"))
        slot = None if cache is None else Slot(cache, self._attending(module).layer_idx, self.cross)
        bias = given.get("position_bias")
        if bias is None and self.hands_on_bias and module.has_relative_attention_bias:
            past = 0 if slot is None else slot.past().length
            bias = module.compute_bias(
                x.shape[1], past + x.shape[1], x.device, past_seen_tokens=past
            )
        is_boolean = mask is not None and mask.dtype == torch.bool
        if self.hands_on_bias and implementation == "sdpa" and is_boolean:
            # Beside a bias, "sdpa" hides with the lowest float, so an empty row is a mean.
            mask = x.new_zeros(()).where(mask, torch.finfo(x.dtype).min)
        if self.cross:
            context = None if slot and slot.past().length else given.get(self.words["context"])
            return Call(x, False, mask, bias, context, cache=slot)
        cos, sin = self._angles(given.get("position_embeddings")) if self.pairs else (None, None)
        # Without a mask, "eager" sees every key and the others go by a flag.
        goes_by_flag = mask is None and x.shape[1] > 1 and implementation != "eager"
        causal = goes_by_flag and self._is_causal(module, given)
        return Call(x, causal, mask, bias, None, cos, sin, cache=slot)

    def _require_understood(self, implementation: str, given: Fields) -> None:
        if implementation not in _IMPLEMENTATIONS:
            raise DeclinedError(f"its attn_implementation is {implementation!r}")
        if given.get("output_attentions", self.config.output_attentions):
            raise DeclinedError("output_attentions is true")
        if given.get("return_shared_kv_states"):
            raise DeclinedError("a draft model wants its keys and values")
        if (given.get(self.words["context"]) is not None) != self.cross and not self.is_nested:
            raise DeclinedError("it is not given the context that its place implies")
        for name in self.unread:
            if given.get(name) is not None:
                raise DeclinedError(f"it is given {name}")

    def _angles(self, embeddings: Any) -> Any:
        if (
            embeddings is None
            or embeddings[0].dim() != 3
            or embeddings[0].shape[2] != self.angle_width
        ):
            raise DeclinedError("its position_embeddings have an unusual form")
        return embeddings

    def _attending(self, module: Any) -> Any:
        return module.self if self.is_nested else module

    def _is_causal(self, module: Any, given: Fields) -> bool:
        if (asked := given.get("is_causal")) is not None:
            return bool(asked)
        return bool(getattr(self._attending(module), "is_causal", False))

    def finish(self, module: Any, call: Call, y: Tensor, _args: Any, _kwargs: Any) -> Any:
        if self.is_nested:
            return module.output.LayerNorm(y + call.x), None
        if self.hands_on_bias:
            return y, call.bias, None
        return (y, None)[: self.outputs]


class Families:
    """Finds the modules of one model in the table."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options = model, options
        self._families: dict[int, _native.Config] = {}

    def _family_of(self, config: Any) -> _native.Config:
        if id(config) not in self._families:
            try:
                self._families[id(config)] = _native.Config(config.to_json_string())
            except ValueError as refusal:
                raise DeclinedError(
                    re.sub("knows only .*", "does not know it", str(refusal))
                ) from None
        return self._families[id(config)]

    def _config_of(self, name: str) -> Any:
        """Returns that of the nearest module that has one."""
        while True:
            config = vars(self._model.get_submodule(name)).get("config")
            if hasattr(config, "model_type") or not name:
                return config if hasattr(config, "model_type") else None
            name = name.rpartition(".")[0]

    def fusion_for(self, name: str, module: nn.Module) -> Fusion:
        if (config := self._config_of(name)) is None:
            raise DeclinedError("attnc does not know it")
        family = self._family_of(config)
        if not type(module).__module__.startswith("transformers.models."):
            raise DeclinedError("its class is not one of Transformers'")
        for part, number in _places(family, name):
            try:
                outline = family.outline(part, number)
            except ValueError as refusal:
                raise DeclinedError(str(refusal)) from None
            if outline["out"] in dict(module.named_modules()):
                return TransformersFusion(self._options, module, config, outline)
        raise DeclinedError("its family has no such module")


def _places(family: _native.Config, name: str) -> Iterator[tuple[int, int]]:
    """The parts and layers whose scope fits. A model may hold a whole checkpoint, or a part."""
    for part, scope in family.scopes().items():
        for number in re.findall(r"\d+", name):
            own, full = f".{name}.", "." + scope.format(number)
            if own.endswith(full) or full.endswith(own):
                yield part, int(number)
