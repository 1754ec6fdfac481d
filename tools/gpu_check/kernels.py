"""One f16 problem, as calls of attnc's kernels and of PyTorch's, and how they are timed."""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from files import binary

TOLERANCE = 1e-3
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


_runtime = ctypes.CDLL(str(binary("libattnc_timed.so")))
_runtime.attnc_last_error.restype = ctypes.c_char_p


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(_runtime.attnc_last_error().decode())


def enter_gpu() -> None:
    _check(_runtime.timed_enter_gpu(None, ctypes.c_size_t(0), ctypes.byref(ctypes.c_int())))


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False

    @property
    def kernel(self) -> str:
        return "decode" if self.queries == 1 else "prefill"

    @property
    def flop(self) -> float:
        pairs = self.queries * ((self.keys + 1) / 2 if self.causal else self.keys)
        return 4 * self.batch * self.heads * pairs * self.dim

    def __str__(self) -> str:
        sizes = f"b={self.batch},h={self.heads},kvh={self.kv_heads},q={self.queries},k={self.keys}"
        return f"{sizes},d={self.dim}" + (",causal" if self.causal else "")


class Problem:
    def __init__(self, shape: Shape, device: str) -> None:
        def normal(heads: int, length: int) -> torch.Tensor:
            return torch.randn(shape.batch, heads, length, shape.dim, device=device).half()

        torch.manual_seed(0)
        self.shape = shape
        self.q = normal(shape.heads, shape.queries)
        self.k, self.v = (normal(shape.kv_heads, shape.keys) for _ in range(2))
        self.out = torch.empty_like(self.q)

    def attnc(self, target: str, candidate: str | None = None) -> Callable[[], object]:
        """Of the stock library, or of a candidate's. Raises RuntimeError if it is wrong."""
        table = candidate and ctypes.CDLL(str(binary(candidate))).candidate_library
        data = (ctypes.c_void_p * 4)(*(t.data_ptr() for t in (self.q, self.k, self.v, self.out)))
        sizes = (ctypes.c_int64 * 7)(*astuple(self.shape))
        plan, size = ctypes.c_void_p(), ctypes.c_size_t()
        _check(
            _runtime.timed_plan(
                table, target.encode(), data, sizes, ctypes.byref(plan), ctypes.byref(size)
            )
        )
        workspace = self.q.new_empty(size.value, dtype=torch.uint8)

        def run() -> None:
            _check(_runtime.timed_run(plan, ctypes.c_void_p(workspace.data_ptr()), size))

        self.out.fill_(torch.nan)
        run()
        if not (error := self._error()) <= TOLERANCE:
            raise RuntimeError(f"on {self.shape} the result is off by {error:.2g}")
        return run

    def _error(self) -> float:
        """Relative L2 against f64, on a sample of the rows of the last head. NaN for any NaN."""
        s = self.shape
        rows = torch.arange(s.queries - 1, -1, -(s.queries // 64 | 1), device=self.q.device)
        scores = self.q[-1, -1, rows].double() @ self.k[-1, -1].double().T / s.dim**0.5
        if s.causal:
            scores[torch.arange(s.keys, device=rows.device) > rows[:, None]] = -torch.inf
        exact = scores.softmax(-1) @ self.v[-1, -1].double()
        error = (self.out[-1, -1, rows] - exact).norm() / exact.norm()
        return float(torch.nan if self.out.isnan().any() else error)

    def peer(self) -> Callable[[], object]:
        options: dict[str, Any] = {"is_causal": self.shape.causal}
        if self.shape.heads != self.shape.kv_heads:
            options["enable_gqa"] = True
        return lambda: sdpa(self.q, self.k, self.v, **options)


def peer_seconds(make: Callable[[], Callable[[], object]]) -> dict[str, float | None]:
    """Times what `make` gives, under each back end. One that refuses the problem has None."""
    times: dict[str, float | None] = dict.fromkeys(PEERS)
    for name, backend in PEERS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):
            times[name] = seconds(make())
    return times


def seconds(run: Callable[[], object]) -> float:
    """The median of five bursts of about 30 ms, each with one wait at its end."""

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def burst(calls: int) -> float:
        start = now()
        for _ in range(calls):
            run()
        return (now() - start) / calls

    burst(1)
    calls = max(1, round(0.03 / burst(1)))
    return statistics.median(burst(calls) for _ in range(5))
