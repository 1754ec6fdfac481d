"""The packed folder's binaries, and how results are written."""

import tarfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / "binaries.tar.gz"
BINARIES = HERE / "binaries"


def unpack() -> None:
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(BINARIES)


def write(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".part")
    draft.write_text(text)
    draft.replace(path)
