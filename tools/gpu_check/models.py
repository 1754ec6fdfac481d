"""One part of the check: a training step and the layer, checked and timed beside PyTorch's."""

import argparse
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa

from binding import attnc, placer
from kernels import TOLERANCE, Shape, peer_seconds, seconds

Run = Callable[[], Any]
Race = tuple[str, Shape, float, Run, Callable[[], Run]]
"""A name, a shape, its FLOPs, attnc's call, and what makes PyTorch's."""


def plain(x: Any) -> Any:
    return x.detach().as_subclass(torch.Tensor)


def check(name: str, actual: Any, exact: Any) -> None:
    error = float((plain(actual) - exact).norm() / exact.norm())
    print(f"{name}: off by {error:.1e}", flush=True)
    if not error <= TOLERANCE:
        sys.exit("FAILED")


class Races:
    def __init__(self, rehearsal: bool) -> None:
        self._rehearsal, self._place = rehearsal, placer(rehearsal)

    def _normal(self, *shape: int, deviation: float = 1) -> Any:
        return self._place((torch.randn(shape) * deviation).half())

    def _replayed(self, run: Run) -> Run:
        if self._rehearsal:
            return run
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def training(self, s: Shape) -> Race:
        q, k, v, d_out = (self._normal(s.batch, s.heads, s.queries, s.dim) for _ in range(4))

        def step(attend: Callable[..., Any], *tensors: Any) -> Any:
            leaves = [x.detach().requires_grad_() for x in tensors[:3]]
            return torch.autograd.grad(attend(*leaves), leaves, tensors[3])

        def ours(*tensors: Any) -> Any:
            if not self._rehearsal:
                return step(functools.partial(attnc.attention, causal=s.causal), *tensors)
            # Autograd would forget that these tensors claim to be CUDA's.
            out, lse = attnc.attention(q, k, v, causal=s.causal, return_lse=True)
            gradients = attnc.attention_backward(d_out, q, k, v, out, lse, causal=s.causal)
            return gradients.q, gradients.k, gradients.v

        peer = functools.partial(sdpa, is_causal=s.causal)
        exact = step(peer, *(plain(x)[-1:, -1:].double() for x in (q, k, v, d_out)))
        for name, actual, wanted in zip("qkv", ours(q, k, v, d_out), exact, strict=True):
            check(f"d_{name} on {s}", actual[-1:, -1:], wanted)
        theirs = functools.partial(step, peer, *map(plain, (q, k, v, d_out)))
        return "training", s, 3.5 * s.flop, lambda: ours(q, k, v, d_out), lambda: theirs

    def layer(self, s: Shape) -> Iterator[Race]:
        """A prompt, and then steps under a window, so that each has as many keys."""
        width = s.heads * s.dim
        weights = [self._normal(rows, width, deviation=width**-0.5) for rows in (3 * width, width)]
        x, token = (self._normal(s.batch, length, width) for length in (s.queries, 1))
        layer = attnc.Layer(weights[0], weights[1], s.heads, window=(s.keys - 1, 0))

        def peer(x: Any, qkv: Any, proj: Any, cache: Any = None) -> Any:
            q, k, v = linear(x, qkv).unflatten(2, (3, s.heads, -1)).permute(2, 0, 3, 1, 4)
            if cache is not None:
                cache[0, :, :, -1:], cache[1, :, :, -1:] = k, v
                k, v = cache
            return linear(sdpa(q, k, v, is_causal=cache is None).transpose(1, 2).flatten(2), proj)

        qkv, proj = map(plain, weights)
        start = plain(x)[-1:, :1024].double()
        check(f"the layer on {s}", layer(x)[-1:, :1024], peer(start, qkv.double(), proj.double()))
        per_token = 8 * s.batch * width**2
        prompt = functools.partial(peer, plain(x), qkv, proj)
        yield "layer", s, s.flop + per_token * s.queries, lambda: layer(x), lambda: prompt

        cache = layer.cache(s.batch, s.keys, "f16")
        layer(x, cache=cache)
        held = plain(self._normal(2, s.batch, s.heads, s.keys, s.dim))
        one = Shape(s.batch, s.heads, s.heads, 1, s.keys, s.dim)
        ours = self._replayed(lambda: layer(token, cache=cache))
        theirs = functools.partial(peer, plain(token), qkv, proj, held)
        yield "layer step", one, one.flop + per_token, ours, lambda: self._replayed(theirs)

    def all(self) -> Iterator[Race]:
        if self._rehearsal:
            small = Shape(1, 1, 1, 20, 20, 64, causal=True)
            yield self.training(small)
            yield from self.layer(small)
            return
        for dim in (128, 64):
            for causal in (False, True):
                yield self.training(Shape(4, 2048 // dim, 2048 // dim, 4096, 4096, dim, causal))
        yield from self.layer(Shape(2, 32, 32, 4096, 4096, 128, causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="the file to append to")
    parser.add_argument("target")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    for name, shape, flop, ours, theirs in Races(arguments.rehearse).all():
        row = {"shape": f"{name}: {shape}", "target": arguments.target, "kernel": name}
        sizes = {"dim": shape.dim, "flop": flop, "attnc": {"default": seconds(ours)}}
        with arguments.rows.open("a") as file:
            file.write(json.dumps(row | sizes | peer_seconds(theirs)) + "\n")


if __name__ == "__main__":
    main()
