"""Where the packed folder's binaries are, and how results are written."""

import io
import os
import tarfile
from collections.abc import Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / "binaries.tar.xz"

# check.py unpacks the archive outside the folder, which must stay small, and tells its parts where.
BINARIES_VARIABLE = "ATTNC_CHECK_BINARIES"

MOST_LOG_BYTES = 2**19


def binary(name: str = "") -> Path:
    return Path(os.environ[BINARIES_VARIABLE], name)


def unpack(into: Path) -> None:
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(into)
    os.environ[BINARIES_VARIABLE] = str(into)


def write(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".part")
    draft.write_bytes(content)
    draft.replace(path)


def archive_of(logs: Iterable[Path]) -> bytes:
    """Returns a .tar.gz of the logs. A long one loses its middle."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for log in logs:
            text = log.read_bytes()
            if len(text) > MOST_LOG_BYTES:
                text = text[: MOST_LOG_BYTES // 2] + b"\n...\n" + text[-MOST_LOG_BYTES // 2 :]
            entry = archive.gettarinfo(log, log.name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    return packed.getvalue()
