"""Scores a Transformers model's heads, ranks them on a text, and writes a page about them."""

import argparse
import glob
import sys
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from tqdm import tqdm

from .._layers.weights import write_atomically
from ..torch import register_transformers
from . import _report
from ._models import is_causal, require_supported

_MAX_CHARACTERS = 1_000_000


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as that") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as that")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def _load(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    require_supported(config)
    register_transformers()
    kind = (
        transformers.AutoModelForCausalLM
        if is_causal(config)
        else transformers.AutoModelForMaskedLM
    )
    model, info = kind.from_pretrained(
        name, attn_implementation="attnc", dtype="float32", output_loading_info=True
    )
    if info["missing_keys"]:
        raise ValueError(
            f"{name} lacks {min(info['missing_keys'])}, so its loss would mean nothing"
        )
    return model


def _require_replaceable(arguments: argparse.Namespace) -> None:
    """Transformers may read any file of a model's folder, so only a page there may be replaced."""
    if not arguments.output.exists():
        return
    config = transformers.utils.cached_file(arguments.model, "config.json")
    folder = Path(str(config)).parent
    names = glob.iglob("**", root_dir=folder, recursive=True)  # noqa: PTH207  # It follows links.
    for path in [arguments.text, *(folder / name for name in names if not name.endswith(".html"))]:
        if path.exists() and path.samefile(arguments.output):
            raise ValueError(f"{arguments.output} is the same file as {path}, which would be lost")


def _write_report(arguments: argparse.Namespace) -> None:
    text = _read(arguments.text)
    if arguments.output.is_dir() or not arguments.output.parent.is_dir():
        raise ValueError(f"cannot write {arguments.output}; name a file in a folder that exists")
    _require_replaceable(arguments)
    model = _load(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[: arguments.tokens]
    if len(ids) < 4:
        raise ValueError(f"{arguments.text} has {len(ids)} tokens; it needs 4 or more")
    data = _report.measure(
        arguments.model, model, tokenizer, ids, lambda title: partial(tqdm, desc=title)
    )
    write_atomically(arguments.output, _report.render(data).encode())
    print(f"wrote {arguments.output}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m attnc.heads", description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the HTML file to write")
    parser.add_argument(
        "--tokens", type=int, default=512, help="how many of the text's to use (512)"
    )
    arguments = parser.parse_args()
    if arguments.tokens < 4:
        parser.error("--tokens must be 4 or more")
    try:
        _write_report(arguments)
    except (OSError, ValueError) as error:
        sys.exit(f"attnc.heads: error: {error}")


if __name__ == "__main__":
    main()
