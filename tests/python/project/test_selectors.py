"""Which commands tools/test and .ci/run run, seen by putting stand-ins in their place."""

import re
import shutil

import pytest

from support import ROOT, run

TOOLS = "tools/setup", "tools/lint", "tools/oldest"


@pytest.fixture
def commands(tmp_path):
    """Runs a copy of the script, and returns the commands that it ran. `failing` names one."""
    for name in ("bin/cmake", "bin/ctest", ".venv/bin/python", *TOOLS):
        program = tmp_path / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text('#!/bin/sh\necho "${0##*/}" "$@" >>log\n[ "${0##*/}" != "$FAILING" ]\n')
        program.chmod(0o755)
    for name in ("bash", "cat", "dirname", "env", "mkdir", "nice", "nproc"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    (tmp_path / ".ci").mkdir()
    for name in ("tools/test", ".ci/run"):
        shutil.copy(ROOT / name, tmp_path / name)

    def run_script(*arguments, script="tools/test", failing="", status=0):
        (tmp_path / "log").write_text("")
        clean = ("env", "-i", f"PATH={tmp_path}/bin", f"FAILING={failing}")
        run(*clean, tmp_path / script, *arguments, status=status)
        return (tmp_path / "log").read_text().splitlines()

    return run_script


def presets(lines, command):
    return [line.split("--preset ")[1].split()[0] for line in lines if line.startswith(command)]


def test_the_default_parts_are_timed_and_run_even_after_a_failure(commands, tmp_path):
    ran = commands(failing="ctest", status=1)
    assert presets(ran, "cmake --build") == presets(ran, "ctest") == ["test"]
    steps = re.findall(r"(\w+) +(\w+) in \d+ s", (tmp_path / "build" / "steps").read_text())
    others = "setup", "packages", "build", "python", "lint"
    assert dict(steps) == dict.fromkeys(others, "passed") | {"cpp": "FAILED"}


@pytest.mark.parametrize("failing", ["setup", "cmake"])
def test_nothing_is_tested_without_a_build(commands, failing):
    assert presets(commands(failing=failing, status=1), "ctest") == []


@pytest.mark.parametrize("failing", ["", "ctest", "python", "lint", "oldest"])
def test_ci_runs_everything_even_after_a_failure(commands, failing, pytestconfig):
    ran = commands(script=".ci/run", failing=failing, status=1 if failing else 0)
    assert presets(ran, "ctest") == ["test", "asan", "tsan", "qemu"]
    assert {"lint", "oldest"} <= set(ran)
    assert any(line.startswith("python -m pytest -n") for line in ran)
    left_out = re.search(r"not \((.*)\)", " ".join(pytestconfig.getini("addopts")))[1].split(" or ")
    assert {f"python -m pytest -m {marker}" for marker in left_out} <= set(ran)


def test_only_the_parts_named_are_built_and_run(commands):
    ran = commands("tsan", "lint")
    assert presets(ran, "cmake --build") == ["test", "tsan"]
    assert presets(ran, "ctest") == ["tsan"]
    assert "lint" in ran
    assert not any(line.startswith("python") for line in ran)


def test_quick_builds_and_runs_less(commands):
    *_, ctest = ran = commands("--quick")
    assert any(line.endswith("--target attnc_tests attnc_thread_tests") for line in ran)
    assert ctest.startswith("ctest --preset test --exclude-regex")


def test_arguments_reach_the_part(commands):
    assert commands("python", "--", "-k", "cache")[-1].endswith(" -k cache")
    assert commands("cpp", "--", "-R", "Decode")[-1].endswith(" -R Decode")


@pytest.mark.parametrize("arguments", ["pyhton", "-- -k cache", "cpp python -- -k cache"])
def test_wrong_usage_runs_nothing(commands, arguments):
    assert commands(*arguments.split(), status=2) == []


def test_ccache_is_used_if_it_is_there(commands, tmp_path):
    def launcher():
        (configure,) = (line for line in commands("cpp") if line.startswith("cmake --preset"))
        return configure.split("-DCMAKE_CXX_COMPILER_LAUNCHER=")[1].split(" ")[0]

    assert launcher() == ""
    (tmp_path / "bin" / "ccache").touch(0o755)
    assert launcher() == f"{tmp_path}/bin/ccache"
