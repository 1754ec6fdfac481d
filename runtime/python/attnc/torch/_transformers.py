"""attn_implementation="attnc" for Hugging Face Transformers, which is imported only on request."""

import functools

from .._options import checked_arithmetic


def register_transformers(name: str = "attnc", arithmetic: str | None = None) -> None:
    """Lets Transformers models be loaded with attn_implementation=`name`.

    `arithmetic` is as for `attnc.attention`. Each name has its own, and a later call replaces it.
    """
    from transformers import AttentionInterface, AttentionMaskInterface  # noqa: PLC0415

    from ._hf import attention, loading, masks  # noqa: PLC0415

    if arithmetic is not None:
        checked_arithmetic(arithmetic)
    loading.add_name(name)
    AttentionInterface.register(name, functools.partial(attention.forward, arithmetic))
    AttentionMaskInterface.register(name, masks.make_mask)


def ensure_registered() -> None:
    """Registers "attnc", but keeps an arithmetic that the user has given it."""
    from ._hf import loading  # noqa: PLC0415

    if "attnc" not in loading.NAMES:
        register_transformers()
