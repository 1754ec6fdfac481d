"""CUDA tensors: which GPU they are on, and the stream that PyTorch is using there."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def on_gpu(x: object) -> Any:
    """`x` if it is a CUDA tensor, or else None. A call's other arrays must be where this one is."""
    return x if getattr(x, "is_cuda", False) else None


@contextlib.contextmanager
def current_stream(tensor: Any) -> Iterator[Any]:
    """Makes the tensor's GPU the current one, and gives its ordinal and stream. None gives None."""
    if tensor is None:
        yield None
        return
    cuda = sys.modules["torch"].cuda
    with cuda.device(tensor.get_device()):
        yield tensor.get_device(), cuda.current_stream().cuda_stream
