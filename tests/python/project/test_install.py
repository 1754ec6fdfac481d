"""Using attnc from outside its checkout."""

import re
import shutil
import sys

import halide
import pytest

from support import BUILD, ROOT, SPECS, run


def build(source, prefix, *definitions):
    run(
        "cmake",
        "-G",
        "Ninja",
        "-S",
        source,
        "-B",
        source / "build",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        *definitions,
    )
    return run("cmake", "--build", source / "build")


def test_the_install_refers_to_nothing_in_the_checkout(prefix):
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(ROOT) not in file.read_text()
    for binary in [prefix / "bin" / "attnc", *prefix.glob("lib*/libattnc.so")]:
        assert str(ROOT) not in run("ldd", binary).replace(str(prefix), "")


@pytest.mark.parametrize("shared", ["OFF", "ON"])
def test_the_examples_build_against_it(prefix, tmp_path, shared):
    source = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    build(source, prefix, f"-Dattnc_SHARED_LIBS={shared}")
    assert "100% tests passed" in run("ctest", "--test-dir", source / "build")
    assert ("libattnc.so" in run("ldd", source / "build" / "example_window")) == (shared == "ON")


@pytest.mark.qemu
def test_a_project_cross_builds_for_arm_against_an_install(prefix, tmp_path):
    run("cmake", "--install", BUILD / "qemu", "--prefix", tmp_path / "arm")
    source = tmp_path / "project"
    source.mkdir()
    shutil.copy(ROOT / "examples" / "window.cpp", source)
    (source / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(outside CXX)
        find_package(attnc REQUIRED)
        attnc_add_library(window SPEC "{SPECS}/sliding_window.toml")
        add_executable(app window.cpp)
        target_link_libraries(app PRIVATE window)""")
    toolchain = f"--toolchain={ROOT}/tools/cmake/arm64.cmake"
    build(source, tmp_path / "arm", toolchain, f"-DATTNC_GENERATOR={prefix}/bin/attnc")
    assert "mean is 949" in run(
        "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", source / "build" / "app"
    )


def test_pkg_config(prefix, tmp_path):
    (folder,) = prefix.glob("lib*/pkgconfig")
    compile_it = 'eval "c++ \\"\\$1\\" $(pkg-config --cflags --libs attnc)"'
    run(
        "sh",
        "-c",
        compile_it,
        "sh",
        ROOT / "examples" / "generation.cpp",
        cwd=tmp_path,
        env={"PKG_CONFIG_PATH": str(folder)},
    )
    assert "128 tokens cached" in run(
        tmp_path / "a.out", env={"LD_LIBRARY_PATH": str(folder.parent)}
    )


def test_two_libraries_and_halide_share_a_process_and_follow_their_inputs(prefix, tmp_path):
    source = shutil.copytree(ROOT / "tests" / "install", tmp_path / "outside")
    build(source, prefix, f"-DOWN_HALIDE={halide.install_dir()}")
    assert run(source / "build" / "program") == "0 2 3\n6 8 0\n"
    assert "Generating" not in build(source, prefix)

    spec = source / "before.toml"
    spec.write_text(spec.read_text().replace("k < q", "k == q"))
    assert build(source, prefix).count("Generating attention") == 1
    assert run(source / "build" / "program") == "2 4 8\n6 8 0\n"
    (source / "after.jsonl").touch()
    assert build(source, prefix).count("Generating attention") == 1
    (prefix / "bin" / "attnc").touch()
    assert build(source, prefix).count("Generating attention") == 2


def test_without_apt_the_quickstart_turns_to_conda_or_says_what_is_missing(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    shutil.copy(ROOT / "environment.yml", tmp_path)
    (programs := tmp_path / "programs").mkdir()
    for name in ("bash", "dirname", "awk", "sort", "head", "sed", "id", "c++", "ninja"):
        (programs / name).symlink_to(shutil.which(name))
    env = {"PATH": str(programs), "MAMBA_EXE": "", "CONDA_EXE": ""}
    printed = run(tmp_path / "tools" / "quickstart", env=env, status=1)
    assert re.findall(r"^  - (\w+)", printed, re.MULTILINE) == ["CMake", "Python"]

    (programs / "conda").write_text('#!/bin/sh\necho "It was asked to $*"; exit 1')
    (programs / "conda").chmod(0o755)
    printed = run(tmp_path / "tools" / "quickstart", env=env, status=1)
    assert re.search(r"asked to create .*/\.conda .* conda-forge gcc .* tomlplusplus", printed)


@pytest.mark.wheel
def test_a_wheel_from_git_works_in_a_new_environment(tmp_path):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for command in ("init", "add -A", "-c user.name=test -c user.email=test commit -m test"):
        run("git", *command.split(), cwd=source)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    # As where MLIR and the four libraries' headers are missing. It is unoptimised, and takes the
    # stock kernels that this build has made, which saves most of the time.
    defined = (
        "CMAKE_DISABLE_FIND_PACKAGE_MLIR=ON",
        "CMAKE_IGNORE_PATH=/usr/include;/usr/local/include",
        f"ATTNC_STOCK_OBJECT={BUILD}/generated/attnc_stock.o",
    )
    keys = "build-type=None", *(f"define.{each}" for each in defined)
    settings = [f"--config-settings=cmake.{key}" for key in keys]  # Debian's pip has no -C.
    url = f"git+{source.as_uri()}"
    log = run(programs / "pip", "wheel", "-v", "--no-deps", *settings, url, cwd=tmp_path)
    assert "cmeel.prefix/include" in log
    assert "packages/cli11/include" in log
    shutil.rmtree(source)
    run(programs / "pip", "install", *tmp_path.glob("attnc-*.whl"))

    code = """if True:
        import attnc, numpy as np, pathlib, sys
        x = np.random.default_rng(0).standard_normal((1, 2, 50, 64), np.float32)
        compiled = attnc.compile(sys.argv[1]).attention(x, x, x, span=8, keep=0)
        assert np.allclose(compiled, attnc.attention(x, x, x, window=(7, 0)), atol=1e-6)
        assert (pathlib.Path(attnc.__file__).parent / "heads" / "report.html").exists()
        assert (pathlib.Path(attnc.__file__).parent / "lib" / "libonnxruntime-attnc.so").exists()
        print(attnc.__file__)"""
    printed = run(
        programs / "python", "-I", "-c", code, SPECS / "sliding_window.toml", cwd=tmp_path
    )
    assert printed.startswith(str(tmp_path))
    assert "MLIR: none" in run(programs / "attnc", "info")
    flags = "--name", "demo", "--head-dim", "64", "--target", "sm_80", "-o", tmp_path
    assert "MLIR" in run(programs / "attnc", "generate", *flags, status=1)
