"""Which commands tools/test runs, seen by putting stand-ins in their place."""

import shutil

import pytest

from support import ROOT, run

STAND_INS = ("bin/cmake", "bin/ctest", "tools/setup", "tools/lint", ".venv/bin/python")


@pytest.fixture
def commands(tmp_path):
    """Runs a copy of the script, and returns the commands that it ran. `failing` names one."""
    for name in STAND_INS:
        program = tmp_path / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text('#!/bin/sh\necho "${0##*/}" "$@" >>log\n[ "${0##*/}" != "$FAILING" ]\n')
        program.chmod(0o755)
    for name in ("bash", "cat", "dirname", "env", "nproc", "paste", "renice"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    (tmp_path / "build").mkdir()
    script = shutil.copy(ROOT / "tools" / "test", tmp_path / "tools")

    def run_script(*arguments, failing="", status=0):
        (tmp_path / "log").write_text("")
        clean = ("env", "-i", f"PATH={tmp_path}/bin", f"FAILING={failing}")
        run(*clean, script, *arguments, status=status)
        return (tmp_path / "log").read_text().splitlines()

    return run_script


def presets(lines, command):
    return [line.split("--preset ")[1].split()[0] for line in lines if line.startswith(command)]


def test_everything_runs_by_default_even_after_a_failure(commands):
    for failing in ("", "ctest", "python", "lint"):
        ran = commands(failing=failing, status=1 if failing else 0)
        assert presets(ran, "ctest") == ["test", "asan", "tsan", "qemu"]
        assert {"python -m pytest", "lint"} <= set(ran)


def test_only_the_parts_named_are_built_and_run(commands):
    ran = commands("tsan", "lint")
    assert presets(ran, "cmake --build") == ["test", "tsan"]
    assert presets(ran, "ctest") == ["tsan"]
    assert "lint" in ran
    assert "python -m pytest" not in ran


def test_quick_builds_and_runs_less(commands):
    *_, ctest = ran = commands("--quick")
    assert any(line.endswith("--target attnc_tests attnc_thread_tests") for line in ran)
    assert ctest.startswith("ctest --preset test --exclude-regex")


def test_arguments_reach_the_part(commands):
    assert commands("python", "--", "-k", "cache")[-1] == "python -m pytest -k cache"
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
