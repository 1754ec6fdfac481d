"""Holds the tree to the picture of its layers in docs/architecture.md."""

import re
from collections import Counter

import pytest

from support import ROOT

CPP = {".c", ".cpp", ".h", ".hpp", ".td"}
MOST_FILES = 20

# Beyond the picture's order: the files under a folder include nothing that matches its pattern.
KEPT_APART = {
    "dsl/": r"runtime/(?!abi/)",
    "compiler/": r"runtime/(?!include/|abi/|threads/cores\.h)",
    "compiler/cuda/": r"compiler/cpu/",
    "runtime/cuda/": r"runtime/cpu/",
    "runtime/bindings/ggml/": r"runtime/(?!include/|bindings/(ggml|shared)/)",
    "runtime/bindings/onnxruntime/": r"runtime/(?!include/|bindings/onnxruntime/)",
    "tools/reference/": r"runtime/(?!include/)|dsl/(?!language/)|compiler/(?!base/)",
}


def read_picture():
    """The picture's folders, from the top. Each two spaces of indent are one folder deeper."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    picture = re.search(r"^## The layers$.*?^```text$(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    folders, path = [], []
    for indent, name in re.findall(r"^( *)(\S+)/(?: |$)", picture, re.MULTILINE):
        path[len(indent) // 2 :] = [name]
        folders.append("/".join(path))
    return folders


LAYERS = read_picture()
TREES = [folder for folder in LAYERS if "/" not in folder]


def files_in(trees, suffixes):
    paths = (path for tree in trees for path in (ROOT / tree).rglob("*"))
    return sorted(path.relative_to(ROOT).as_posix() for path in paths if path.suffix in suffixes)


def folder_of(file):
    return file.rpartition("/")[0]


def included_by(file):
    """The project's files that `file` includes, however it spells their paths."""
    text = (ROOT / file).read_text()
    for name in re.findall(r'^\s*#?\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        for base in (ROOT / folder_of(file), ROOT, ROOT / "runtime" / "include"):
            if (base / name).is_file():
                yield (base / name).resolve().relative_to(ROOT).as_posix()
                break


def may_include(file, header):
    above = LAYERS[: LAYERS.index(folder_of(file)) + 1]
    barred = (pattern for folder, pattern in KEPT_APART.items() if file.startswith(folder))
    return folder_of(header) in above and not any(re.match(each, header) for each in barred)


def test_the_picture_has_every_folder_of_cpp_and_no_folder_that_is_gone():
    assert TREES == ["runtime", "dsl", "compiler", "tools"]
    assert {folder_of(file) for file in files_in(TREES, CPP)} - set(LAYERS) == set()
    assert [folder for folder in LAYERS if not (ROOT / folder).is_dir()] == []


@pytest.mark.parametrize("tree", TREES)
def test_includes_follow_the_order_of_the_layers(tree):
    includes = [(file, header) for file in files_in([tree], CPP) for header in included_by(file)]
    assert includes
    assert [pair for pair in includes if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("runtime/call/problem.h", "runtime/cpu/dispatch.h"),
        ("runtime/cpu/dispatch.h", "runtime/cpu/tiles/scorer.h"),
        ("runtime/api/layer.cpp", "dsl/language/spec.h"),
        ("runtime/cuda/layer/layer.h", "runtime/cpu/cache/layer_cache.h"),
        ("dsl/algorithm/attention.h", "runtime/base/error.h"),
        ("compiler/base/target.h", "runtime/base/error.h"),
        ("compiler/cuda/common/work.h", "compiler/cpu/builder/tiling.h"),
        ("tools/reference/attention.cpp", "dsl/scalar/math.h"),
        ("tools/cli/run.cpp", "tests/support/tester.h"),
    ],
)
def test_an_include_across_the_layers_is_caught(file, header):
    assert not may_include(file, header)


def test_no_folder_is_crowded():
    sources = files_in([*TREES, "examples", "tests"], {*CPP, ".py", ".pyi"})
    counts = Counter(map(folder_of, sources))
    assert {folder for folder, count in counts.items() if count > MOST_FILES} == set()
