"""Runs the examples of the manual, page by page, in a folder that has the files they name."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from support import BUILD, EMULATED, ROOT, cli, normal, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Lines that build attnc again, with what stands for them.
BUILDS = {
    "tools/quickstart": "tools/test, which has just built and run its example",
    "tools/test": "this run",
    "tools/setup": "this run; the qemu preset is the arm64 one with tests",
    "cmake --build build &&": "the fixture `prefix`",
    "cmake --preset arm64": "test_install.py",
    "pip install": "test_install.py",
    "tools/llama": "nothing, since llama.cpp takes too long to build",
    "ATTNC_ARITHMETIC=i8 tools/llama": "nothing, likewise",
    "export GGML_BACKEND_PATH": "the Ggml tests",
    "llama-": "tools/llama --check",
    "whisper-cli": "the Ggml tests",
    "tools/gpu-check": "test_cuda_command.py",
    "python3 gpu-check": "test_cuda_command.py",
}

# The commands run as written, but for how long they take.
SHORTER = {
    r"--budget \w+": "--budget 1s",
    r"generate --model": "generate --target host --model",
    r"tune --model SmolLM2( --tokens \d+)?": "tune --model SmolLM2 --tokens 32",
    r"attnc.heads openai-community/gpt2": "attnc.heads openai-community/gpt2 --tokens 4",
}

C_PROGRAM = """#include <stdio.h>
#include "demo.h"
enum { batch = 2, heads = 3, length = 20, count = batch * heads * length * 72 };
static float q[count], k[count], v[count], out[count], lse[count], d_out[count], d_q[count];
int main(void) {
  void* stream = NULL;
  for (int n = 0; n < count; ++n) v[n] = 5;
  %s
  printf("%%.3f\\n", out[count - 1]);
}"""

KEEP_LSE = """args.lse = attnc_bhsd(lse, ATTNC_F32, batch, heads, length, 1);
attnc_attention(&args, &options);"""

ENTER_GPU = """int cuInit(unsigned), cuDevicePrimaryCtxRetain(void**, int), cuCtxSetCurrent(void*);
void* context;
cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
out[count - 1] = 0;
options.library = NULL;"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def c_program(*parts):
    (calling,) = blocks(ROOT / "docs" / "linking.md", "c")
    return C_PROGRAM % "\n".join([calling, *parts])


@pytest.fixture
def shell(tmp_path, prefix):
    """Runs a script as a user who has installed attnc would."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "app.c").write_text(c_program())
    (tmp_path / "demo.toml").write_text("name = 'demo'\nhead_dim = 72")
    (tmp_path / "notes.txt").write_text("The tide was out, and the boats lay on their sides.")
    np.save(tmp_path / "x.npy", normal(1, 9, 768))
    (libraries,) = prefix.glob("lib*")
    environment = {
        "PATH": f"{prefix}/bin:{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        "PYTHONPATH": str(BUILD / "python"),
        "CMAKE_PREFIX_PATH": str(prefix),
        "PKG_CONFIG_PATH": "lib/pkgconfig",
        "LD_LIBRARY_PATH": "lib",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "RANK": "0",
        "WORLD_SIZE": "1",
    }
    for name, target in (("lib", libraries), ("include", prefix / "include")):
        (tmp_path / name).symlink_to(target)
    return lambda script, **more: run("bash", "-ec", script, cwd=tmp_path, env=environment | more)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_specs_and_python_of_a_page(page, shell, tmp_path, download):
    if re.search("model.safetensors|openai-community/gpt2", page.read_text()):
        gpt2 = Path(download("openai-community/gpt2"))
        (tmp_path / "model.safetensors").symlink_to(gpt2 / "model.safetensors")
    if "--model SmolLM2" in page.read_text():
        (tmp_path / "SmolLM2").symlink_to(download("HuggingFaceTB/SmolLM2-135M-Instruct"))
        np.save(tmp_path / "tokens.npy", normal(1, 9, 576))
    if "attnc.onnxruntime" in "".join(blocks(page, "python")):
        minilm = Path(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        (tmp_path / "model.onnx").symlink_to(minilm / "onnx" / "model.onnx")
    for spec in blocks(page, "toml"):
        (tmp_path / f"{re.search(r'name = .([a-z]+)', spec)[1]}.toml").write_text(spec)
    for entry in blocks(page, "json"):
        (tmp_path / "shown.jsonl").write_text(entry.replace("\n", ""))
        cli("bench", "--shape", "q=9,d=8", "--tuning", tmp_path / "shown.jsonl")
    for script in blocks(page, "sh"):
        for pattern, shorter in SHORTER.items():
            script = re.sub(pattern, shorter, script)  # noqa: PLW2901
        shell("\n".join(s for s in script.splitlines() if not s.startswith(tuple(BUILDS))))
    if code := "".join(blocks(page, "python")):
        (tmp_path / "page.py").write_text(code)
        shell(f"'{sys.executable}' page.py")


def test_the_c_and_cmake_examples(shell, tmp_path):
    (cmake,) = blocks(ROOT / "docs" / "linking.md", "cmake")
    preamble = "cmake_minimum_required(VERSION 3.25)\nproject(app C)\n"
    (tmp_path / "CMakeLists.txt").write_text(preamble + cmake)
    assert shell("(cmake -G Ninja -B build && cmake --build build) >log; build/app") == "5.000\n"

    (tmp_path / "app.c").write_text(
        c_program(KEEP_LSE, *blocks(ROOT / "docs" / "training.md", "c"))
    )
    assert shell("cmake --build build >log; build/app") == "5.000\n"

    shutil.copy(Path(EMULATED["LD_LIBRARY_PATH"]) / "libcuda.so.1", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        f"{preamble}{cmake}target_link_libraries(app PRIVATE {tmp_path}/libcuda.so.1)"
    )
    (tmp_path / "app.c").write_text(c_program(ENTER_GPU, *blocks(ROOT / "docs" / "cuda.md", "c")))
    assert shell("cmake --build build >log; build/app", **EMULATED) == "5.000\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
