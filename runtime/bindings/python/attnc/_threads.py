"""Whose threads a call runs on."""

import functools
from pathlib import Path
from typing import Any

from . import _native
from ._scalars import integer
from ._tensors import torch_of

MAX_THREADS = 1024


@functools.cache
def _share_openmp(torch: Any) -> bool:
    return _native.find_openmp(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


def workers(like: object, threads: int | None) -> tuple[int, bool]:
    """How many threads to use, where 0 is all, and whether they are PyTorch's."""
    count = 0 if threads is None else integer(threads, "threads", 1, MAX_THREADS)
    torch = torch_of(like)
    if torch is None:
        return count, False
    return count or min(torch.get_num_threads(), MAX_THREADS), _share_openmp(torch)
