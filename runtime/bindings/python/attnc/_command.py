"""The attnc command that comes inside the package."""

import importlib.util
import os
import sys
from pathlib import Path

PROGRAM = Path(__file__).parent / "bin" / "attnc"


def environment() -> dict[str, str]:
    """This process's, with the way to libHalide, wherever its wheel was installed."""
    halide = importlib.util.find_spec("halide")
    if halide is None or halide.origin is None:
        return dict(os.environ)
    paths = [str(Path(halide.origin).parent / "lib64"), os.environ.get("LD_LIBRARY_PATH")]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def main() -> None:
    os.execve(PROGRAM, ["attnc", *sys.argv[1:]], environment())
