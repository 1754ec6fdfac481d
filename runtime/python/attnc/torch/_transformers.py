"""attn_implementation="attnc" for Hugging Face Transformers, which is imported only on request."""


def register_transformers() -> None:
    """Lets Transformers models be loaded with attn_implementation="attnc"."""
    from transformers import AttentionInterface, AttentionMaskInterface  # noqa: PLC0415

    from ._hf import attention, loading, masks  # noqa: PLC0415

    AttentionInterface.register("attnc", attention.forward)
    AttentionMaskInterface.register("attnc", masks.make_mask)
    loading.install()
