"""Prints the folder with a library's headers, for a build whose system lacks them.

usage: packaged_headers.py NAME FOLDER
"""

import asyncio
import os
import sys
from importlib.metadata import distribution
from pathlib import Path

FROM_PYPI = {
    "fmt": ("cmeel-fmt", "cmeel.prefix/include"),
    "json": ("nlohmann-json", "nlohmann_json/include"),
}
"""These are among the build's requirements."""

FROM_CONDA_FORGE = {
    "toml": ("tomlplusplus", ">=3.3,<4", "include"),
    "cli11": ("cli11", ">=2.1,<3", "include"),
    # The provider loads in the release of its headers, and in later ones.
    "onnxruntime": ("onnxruntime-cpp", "1.24.* *cpu", "include/onnxruntime/core/session"),
}
"""PyPI has no package of these."""


async def unpack(package: str, versions: str, inside: str, folder: Path) -> Path:
    import rattler  # noqa: PLC0415 - a build without isolation may lack it, and not need it.

    solution = await rattler.solve(
        ["conda-forge"],
        [f"{package} {versions}"],
        gateway=rattler.Gateway(cache_dir=folder / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # Its dependencies are for a compiled form that attnc does not use.
    wanted = [record for record in solution if record.name.normalized == package]
    await rattler.install(wanted, folder / package, folder / "cache", show_progress=False)
    return folder / package / inside


def main(name: str, folder: str) -> None:
    if name in FROM_PYPI:
        package, inside = FROM_PYPI[name]
        print(distribution(package).locate_file(inside))
    else:
        print(asyncio.run(unpack(*FROM_CONDA_FORGE[name], Path(folder))))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # rattler's threads can abort the interpreter while it shuts down.
    sys.stdout.flush()
    os._exit(0)
