"""From the name of a model to its folder."""

import os
import re

_FILES = ["config.json", "adapter_config.json", "model*.safetensors", "model*.index.json"]


def folder_of(model: str | os.PathLike[str], revision: str | None) -> bytes:
    """Text of the form "owner/name" is a model on the Hugging Face Hub, unless it is a path."""
    path = os.fsencode(model)
    if b"\0" in path:
        raise ValueError(f"folder is {model!r}, which has a null character")
    is_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not is_name or os.path.exists(path):  # noqa: PTH110
        if revision is not None:
            raise ValueError(f"revision is given, but {model!r} is not a name on the hub")
        return path
    try:
        from huggingface_hub import snapshot_download  # noqa: PLC0415
    except ImportError:
        raise ValueError(
            f"{model!r} is not a folder; to download it, install huggingface_hub"
        ) from None
    try:
        return os.fsencode(snapshot_download(str(model), revision=revision, allow_patterns=_FILES))
    except OSError as failure:
        raise ValueError(
            f"{model!r} is not a folder, and could not be downloaded: {failure}"
        ) from failure
