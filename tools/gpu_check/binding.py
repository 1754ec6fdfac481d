"""One part of the check: the Python package on CUDA tensors, against PyTorch in f64."""

import contextlib
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from files import binary

if not binary(f"attnc/_native{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
    sys.exit(
        f"FAILED: pack the folder again, with tools/gpu-check {sysconfig.get_python_version()}"
    )
sys.path.insert(0, str(binary()))
import attnc as attnc  # noqa: PLC0414 - models.py takes it from here.


class Pretending(torch.Tensor):
    """PyTorch cannot use the emulator, so in a rehearsal its tensors only claim to be CUDA's."""

    is_cuda, is_cpu = True, False

    def get_device(self) -> int:
        return 0


def check(inputs: list[Any], out: Any) -> None:
    q, k, v = (x.as_subclass(torch.Tensor).double() for x in inputs)
    exact = sdpa(q, k, v, is_causal=True)
    error = float((out.as_subclass(torch.Tensor) - exact).norm() / exact.norm())
    print(f"{attnc.describe(*inputs)}: off by {error:.1e}", flush=True)
    if not error <= {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[out.dtype]:
        sys.exit("FAILED")


def replay_on_a_side_stream(inputs: list[Any]) -> None:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        check(inputs, attnc.attention(*inputs, causal=True))
    with torch.cuda.graph(graph, stream=stream):
        out = attnc.attention(*inputs, causal=True)
    inputs[0].normal_()
    graph.replay()
    check(inputs, out)


def placer(rehearsal: bool) -> Callable[[torch.Tensor], Any]:
    """Returns the function that moves a tensor to the GPU."""
    if not rehearsal:
        return torch.Tensor.cuda
    stream = types.SimpleNamespace(cuda_stream=1)
    mock.patch.multiple(
        torch.cuda, device=contextlib.nullcontext, current_stream=lambda: stream
    ).start()
    return lambda x: x.as_subclass(Pretending)


def main(rehearsal: bool) -> None:
    torch.manual_seed(0)
    place = placer(rehearsal)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        drawn = [torch.randn(1, 1, 70 if rehearsal else 1100, 64).to(dtype) for _ in range(3)]
        inputs = list(map(place, drawn))
        check(inputs, attnc.attention(*inputs, causal=True))
        if not rehearsal:
            replay_on_a_side_stream(inputs)


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
