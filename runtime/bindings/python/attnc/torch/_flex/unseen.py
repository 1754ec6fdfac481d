"""Recovers the calls that Dynamo puts in its graph without telling a mode, such as `abs(x)`.

PyTorch has no public way to read the graph while it is being made. A value's origin goes back to
the traced code as one string, in postfix order, since Dynamo cannot take other constants there.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

_KEY, _UNKNOWN = "attnc_origin", "?"
_READERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "device": torch.device,
    "dtype": lambda text: getattr(torch, text.removeprefix("torch.")),
}
_last = threading.local()


def _origin(x: Any) -> str:
    if not isinstance(x, torch.fx.Node):
        return f"{type(x).__name__}={x}" if type(x).__name__ in _READERS else _UNKNOWN
    name = getattr(x.target, "__name__", "")
    if _KEY in x.meta or not (name == "getitem" or hasattr(torch, name)):
        return str(x.meta.get(_KEY, _UNKNOWN))
    operands = [*map(_origin, (*x.args, *x.kwargs.values()))]
    return " ".join([*operands, f"call={','.join([name, str(len(operands)), *x.kwargs])}"])


def _note(context: Any) -> None:
    node = context.get_local("x").as_proxy().node
    for user in node.users:  # These read what `x` stood for until now.
        user.meta[_KEY] = _origin(user)
    node.meta[_KEY] = f"step={context.get_local('number').as_python_constant()}"


def _look(context: Any) -> None:
    _last.origin = _origin(context.get_local("x").as_proxy().node)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_origin() -> str:
    return str(_last.origin)


def note(x: Tensor, number: int) -> None:
    """Tells the graph which step `x` stands for."""
    comptime(_note)


def recovered(x: Tensor, stand_in: Callable[[int], Tensor], call: Callable[..., Any]) -> Any:
    """Makes `x` again from the stand-ins of steps, with a mode's `call`. It may give None."""
    comptime(_look)
    stack = []
    for word in _last_origin().split():
        kind, _, text = word.partition("=")
        if kind == _UNKNOWN:
            return None
        if kind != "call":
            stack.append(stand_in(int(text)) if kind == "step" else _READERS[kind](text))
            continue
        name, count, *keywords = text.split(",")
        kwargs = {key: stack.pop() for key in keywords[::-1]}
        args = [stack.pop() for _ in range(int(count) - len(keywords))][::-1]
        function = Tensor.__getitem__ if name == "getitem" else getattr(torch, name)
        stack.append(call(function, (), args, kwargs))
    return stack[0]
