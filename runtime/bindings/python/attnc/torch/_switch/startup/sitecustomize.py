"""Every Python under `python -m attnc.torch` runs this as it starts.

It turns the switch on once PyTorch is imported. A process keeps each of its counts in a mapped
file, since workers are often killed, and the first process sums the files when it ends.
"""

import atexit
import functools
import importlib
import json
import mmap
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

_VARIABLE = "ATTNC_SWITCH"
_HERE = str(Path(__file__).parent)


def environment_for(options: dict[str, Any]) -> dict[str, str]:
    """Returns the environment of the program that this process is about to become."""
    folder = tempfile.mkdtemp(prefix="attnc-")
    run = json.dumps({"options": options, "folder": folder, "first": os.getpid()})
    path = os.pathsep.join(filter(None, [_HERE, os.environ.get("PYTHONPATH")]))
    return {**os.environ, _VARIABLE: run, "PYTHONPATH": path}


@functools.cache
def _counter(folder: str, outcome: str) -> memoryview:
    try:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=f".{outcome}", delete=False) as file:
            file.truncate(8)
            return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    except OSError:  # The first process has ended, or this is another machine.
        return memoryview(bytearray(8)).cast("q")


def _count(folder: str, outcome: str) -> None:
    _counter(folder, outcome)[0] += 1


def _report(folder: str, first: int) -> None:
    if os.getpid() != first:
        return
    counts: Counter[str] = Counter()
    for file in Path(folder).glob("*"):
        counts[file.name.partition(".")[2]] += int.from_bytes(file.read_bytes(), sys.byteorder)
    shutil.rmtree(folder, ignore_errors=True)
    taken = counts.pop("", 0)
    reasons = ", ".join(f"{reason}: {n}" for reason, n in counts.most_common())
    line = f"attnc: {taken} calls taken, {counts.total()} declined"
    print(f"{line} ({reasons})" if reasons else line, file=sys.stderr)


def _import_attnc() -> None:
    try:
        importlib.import_module("attnc.torch")
    except ImportError as error:  # The program has started the Python of another environment.
        print(f"attnc: {sys.executable} runs without the switch: {error}", file=sys.stderr)


def _enable(run: dict[str, Any]) -> None:
    state: Any = sys.modules["attnc.torch._switch.state"]
    state.observer = functools.partial(_count, run["folder"])
    sys.modules["attnc.torch"].enable(**run["options"])


class _AfterImport:
    """A finder that lets the others find a module, and adds an action to its loading."""

    def __init__(self, actions: dict[str, Any]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions:
            return None
        others: list[Any] = [each for each in sys.meta_path if each is not self]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if action := self._actions.pop(module.__name__, None):
                    action()

            spec.loader.exec_module = exec_module
        return spec


def _start() -> None:
    if text := os.environ.get(_VARIABLE):
        run = json.loads(text)
        # The program may import either first, and each then imports the other.
        actions = {"torch": _import_attnc, "attnc.torch": functools.partial(_enable, run)}
        sys.meta_path.insert(0, _AfterImport(actions))
        os.register_at_fork(after_in_child=_counter.cache_clear)
        atexit.register(_report, run["folder"], run["first"])

    # This module has hidden any other of its name.
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _start()
