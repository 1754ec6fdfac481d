"""Runs an unchanged Python program, and its worker processes, with attention on attnc."""

import argparse
import os
import sys

from ._switch.control import enable
from ._switch.startup.sitecustomize import environment_for


def _interpreter() -> list[str]:
    """Returns this Python with its own flags, without the `-m attnc.torch` that follows them."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    name = words.pop()
    # The module's name and the flag may be joined, and so may the flag and those before it.
    last = name.partition("attnc.")[0] or words.pop()
    return [sys.executable, *words, *([] if last == "-m" else [last.removesuffix("m")])]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m attnc.torch",
        usage="%(prog)s [--arithmetic A] [--tolerance T] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--arithmetic", metavar="A", help="f32, bf16, i16 or i8")
    parser.add_argument("--tolerance", metavar="T", type=float, help="as for attnc.attention")
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="runs a module, as Python does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    known, unknown = parser.parse_known_args()
    if unknown:
        parser.error(f"unknown option {unknown[0]}; Python's own flags go before -m attnc.torch")
    options = vars(known)
    module, script = options.pop("m"), options.pop("script")
    if not (script if module is None else module):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's flags -E, -I and -S would leave the switch off; remove them")
    try:
        enable(**options)
    except ValueError as error:
        parser.error(str(error))
    # A new Python has not imported PyTorch, so the program can still set its environment first.
    program = script if module is None else ["-m", *module, *script]
    os.execve(sys.executable, [*_interpreter(), *program], environment_for(options))


if __name__ == "__main__":
    main()
