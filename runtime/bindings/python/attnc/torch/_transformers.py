"""attn_implementation="attnc" for Hugging Face Transformers, which is imported only on request."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._kernels import STOCK, Kernels
from .._options import checked_arithmetic
from ._operators import checked_kernels, checked_params


@dataclass(frozen=True)
class _Registration:
    """Unpickling this registers the name."""

    name: str
    settings: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return ensure_registered, (self.name, *self.settings)

    def __deepcopy__(self, _memo: Any) -> "_Registration":
        return self


def register_transformers(
    name: str = "attnc",
    arithmetic: str | None = None,
    kernels: Kernels | None = None,
    *,
    params: Mapping[str, Any] | None = None,
) -> None:
    """Lets Transformers models be loaded with attn_implementation=`name`.

    `arithmetic` is as for `attnc.attention`. `kernels` are from `attnc.compile`, and every layer
    passes them `params`. Each name has its own settings, and a later call replaces them.
    """
    from transformers import AttentionInterface, AttentionMaskInterface  # noqa: PLC0415
    from transformers.utils.versions import require_version  # noqa: PLC0415

    # Releases differ in the masks that their models expect, so an older one could be wrong.
    require_version("transformers>=5.27.0.dev0", "attnc is tested with no older release.")
    from ._hf import attention, loading, masks  # noqa: PLC0415

    if arithmetic is not None:
        checked_arithmetic(arithmetic)
    settings = attention.Settings(
        arithmetic,
        STOCK if kernels is None else checked_kernels(kernels),
        {} if params is None else params,
    )
    checked_params(settings.kernels, settings.params)
    loading.add_name(name, _Registration(name, settings))
    AttentionInterface.register(name, functools.partial(attention.forward, settings))
    AttentionMaskInterface.register(name, masks.make_mask)


def ensure_registered(
    name: str = "attnc",
    arithmetic: str | None = None,
    kernels: Kernels | None = None,
    params: Mapping[str, Any] | None = None,
) -> None:
    """Registers the name, but keeps any settings that the user has given it."""
    from ._hf import loading  # noqa: PLC0415

    if name not in loading.NAMES:
        register_transformers(name, arithmetic, kernels, params=params)
