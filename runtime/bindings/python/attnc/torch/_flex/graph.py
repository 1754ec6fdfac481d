"""Traces a tape into ATen's operators with PyTorch's make_fx.

PyTorch thus decides what each function and method means, and what type each result has.
"""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from .pointwise import FILLS, OPERATORS
from .steps import INPUT, Step, replay

_tracing = threading.Lock()  # make_fx changes globals.


class Graph(NamedTuple):
    nodes: list[Node]
    """The inputs come first."""
    results: list[Node]
    steps: dict[Node, int]
    """The step that has a node's value, unless the node is only a part of one."""


def name_of(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "tensor")


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table: Any = torch.export.default_decompositions()
    kept = (*OPERATORS, *FILLS, "detach")
    return {op: table[op] for op in list(table) if op.overloadpacket.__name__ not in kept}


def trace(steps: Sequence[Step], results: Sequence[int]) -> Graph:
    places = [n for n, step in enumerate(steps) if step[0] == INPUT]
    numbers: list[int] = []

    def program(*inputs: Tensor) -> list[Tensor]:
        given = dict(zip(places, inputs, strict=True))
        values = replay(steps, range(len(steps)), given, inputs[0].device)
        numbers.extend(n for n, x in values.items() if isinstance(x, Tensor))
        found = [values[n] for n in (*results, *numbers)]
        return [x if isinstance(x, Tensor) else torch.full((), x) for x in found]

    # These have no memory, since a captured tensor may be large.
    inputs = [torch.empty((), dtype=steps[n][1]).expand(steps[n][2]) for n in places]
    *nodes, output = make_fx(program, _decompositions(), tracing_mode="fake")(*inputs).graph.nodes
    outputs = list(output.args[0])
    of_steps = zip(reversed(outputs), reversed(numbers), strict=False)
    return Graph(nodes, outputs[: len(results)], dict(of_steps))


def apart(function: Any, *arguments: Any) -> Any:
    """Calls it on a new thread, which has none of the caller's modes, such as another tracer."""
    with _tracing, ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
