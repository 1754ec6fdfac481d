"""What the kernels of the switch share: its options, and the counts of their calls."""

from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from typing import Any

TAKEN = ""
"""A call's outcome is this, or else the reason for which it was declined."""

INVALID = "invalid arguments"
"""Such a call is declined too, since programs expect PyTorch's own error."""

options: dict[str, Any] | None = None
"""The options of the innermost switch, or None while all are off."""

totals: defaultdict[str, int] = defaultdict(int)
callers: set[int] = set()
"""The threads that have made calls."""

observer: Callable[[str], None] | None = None
"""`python -m attnc.torch` sets this, to count over all of a program's processes."""


def count(outcome: str) -> None:
    totals[outcome] += 1
    callers.add(get_ident())
    if observer:
        observer(outcome)
