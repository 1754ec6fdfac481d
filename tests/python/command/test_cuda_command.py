"""The command on CUDA targets, ptxas on what it emits, and the folder of tools/gpu-check."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton

from support import BUILD, EMULATED, NO_CACHE, ROOT, SPECS, cli, run

PTXAS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"
DEMO = "--name", "demo", "--head-dim", "32", "--dtype", "f16"
SHARED_KERNELS = 8  # Every library has these, whatever its heads and types.


def assemble(path, target):
    return run(PTXAS, "-v", "--gpu-name", target, path, "-o", path.with_suffix(f".{target}"))


def test_every_stock_kernel_assembles_whole_and_without_spills(tmp_path):
    embedded = (BUILD / "generated" / "attnc_stock.o").read_bytes()
    files = []
    for ptx in re.findall(rb"\.version \d\.\d\n\.target sm_80\n[^\0]*", embedded):
        assert b".extern .func" not in ptx
        # A shared array of its own would be one byte long, which no emulator would notice.
        assert not re.search(rb"^\s*(\.visible )?\.shared ", ptx, re.MULTILINE)
        files.append(tmp_path / (re.search(rb"\.entry (\w+)", ptx)[1].decode() + ".ptx"))
        files[-1].write_bytes(ptx)
    tiles = {file: int(d[1]) for file in files if (d := re.search(r"_tile_d(\d+)", file.name))}
    # Each type has three forward kernels and three backward ones, and one more prefill at 128
    # and backward kernel at 256.
    assert sorted(tiles.values()) == sorted([32, 64, 80, 96, 128, 192, 256] * 12 + [128, 256] * 2)
    assert len(files) == len(tiles) + 9 * 4 + SHARED_KERNELS + 3 + 4

    small = [file for file in files if tiles.get(file, 256) <= 128 or "_project_" in file.name]
    jobs = [(file, "sm_80") for file in files] + [(file, "sm_90") for file in small]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (file, _), report in zip(jobs, pool.map(lambda job: assemble(*job), jobs), strict=True):
            assert "warning" not in report
            if file in small:
                assert " 0 bytes spill stores, 0 bytes spill loads" in report


def test_the_kernels_on_warp_groups_neither_spill_nor_serialise(tmp_path):
    embedded = (BUILD / "generated" / "attnc_stock.o").read_bytes()
    files = []
    for number, ptx in enumerate(
        re.findall(rb"\.version \d\.\d\n\.target sm_90a\n[^\0]*", embedded)
    ):
        files.append(tmp_path / f"{number}.ptx")
        files[-1].write_bytes(ptx)
    assert len(files) == 2 * len([64, 128, 192, 256])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for report in pool.map(lambda file: assemble(file, "sm_90a"), files):
            assert not re.search("warning|Performance Loss|ignored", report)
            assert " 0 bytes spill stores, 0 bytes spill loads" in report
            # `setmaxnreg` hands these out again, and would wait for ever if there were fewer.
            assert "Used 168 registers" in report


def test_the_stages_are_emitted_and_the_bytes_repeat(tmp_path):
    with_ptxas = {"PATH": f"{PTXAS.parent}:{os.environ['PATH']}"}
    flags = *DEMO, "--target", "sm_80,sm_90"
    cli("generate", *flags, "--emit", "mlir,ptx,stmt", "-o", tmp_path / "a", env=with_ptxas)
    cli("generate", *flags, "-o", tmp_path / "b", env=with_ptxas | NO_CACHE)
    archive = (tmp_path / "a" / "libdemo.a").read_bytes()
    assert cli("generate", *flags, "--progress", "-o", tmp_path / "kept", env=with_ptxas) == ""
    for other in ("b", "kept"):
        assert archive == (tmp_path / other / "libdemo.a").read_bytes()
    assert archive.count(b"\x7fELF") == 1 + 2 * (
        SHARED_KERNELS + 5
    )  # The table, and each kernel's two cubins.

    stages = sorted((tmp_path / "a").glob("demo_tile_*_r128*"))
    marks = ["tile.dot", "#tile.mma", "tile.copy", "tile.wait", "nvvm.mma", "mma.sync.aligned"]
    assert [mark in stage.read_text() for mark, stage in zip(marks, stages, strict=True)] == [
        True
    ] * 6
    assert "gpu_thread_barrier" in (tmp_path / "a" / "demo_plain_d32v32.stmt").read_text()
    assert "need a CUDA target" in cli("generate", *DEMO, "--emit", "ptx", "-o", tmp_path, status=2)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_without_a_driver_cuda_is_an_error_and_the_cpu_works(tmp_path):
    assert "GPU: none" in cli("info")
    tune = "tune", "--cuda", "--shape", "q=64,d=32,dtype=f16", "-o", tmp_path / "t.jsonl"
    assert "CUDA was asked for, but" in cli(*tune, status=1)
    cases = BUILD / "bin" / "attnc_gpu_cases"
    printed = run(cases, "--gtest_filter=EdgeCase.Odd*/cuda:EdgeCase.Odd*/x86_64", status=1)
    assert "CUDA was asked for, but" in printed
    assert "[       OK ] EdgeCase.OddHeadDimensions/x86_64" in printed


def test_tuning_writes_what_generate_reads(tmp_path):
    assert "Emulated sm_90 (sm_90)" in cli("info", env=EMULATED)
    file = tmp_path / "t.jsonl"
    tune = "tune", "--cuda", "-o", file, "--budget", "10m", "--hold", "rows,warps,keys"
    printed = cli(*tune, "--shape", "h=1,q=40,d=16,dtype=f16", "--start", "stages=1", env=EMULATED)
    assert "sm_80 prefill d=16, 3 tried" in printed
    assert "dropped" not in printed
    entry = json.loads(file.read_text())
    assert (entry["machine"], entry["target"]) == ("Emulated sm_80", "sm_80")

    entry["schedule"] = {"rows": 32, "warps": 2, "keys": 16, "stages": 3}
    file.write_text(json.dumps(entry))
    flags = "--name", "demo", "--head-dim", "16", "--dtype", "f16", "--target", "sm_80"
    assert cli("generate", *flags, "--tuning", file, "--emit", "ptx", "-o", tmp_path) == ""
    assert (tmp_path / "demo_tile_d16v16_f16_r32k16w2s3.ptx").exists()

    file.write_text(json.dumps(entry | {"schedule": {"rows": 48, "warps": 2}}))
    printed = cli("generate", *flags, "--tuning", file, "-o", tmp_path, status=1)
    assert re.search("t.jsonl:1:.*rows must be a multiple of 16 for each warp", printed)
    file.unlink()
    assert "does not run on tensor cores" in cli(
        *tune, "--shape", "q=40,d=16", env=EMULATED, status=1
    )


def test_warp_groups_have_their_own_knobs(tmp_path):
    file = tmp_path / "t.jsonl"
    tune = "tune", "--cuda", "--target", "sm_90a", "-o", file, "--shape", "h=1,q=40,d=64,dtype=f16"
    flags = "--budget", "10m", "--hold", "groups,keys,stages,overlap", "--start", "keys=16"
    printed = cli(*tune, *flags, env=EMULATED | {"STAND_IN_FIRST_GPU": "1"})
    assert "sm_90a prefill d=64, 1 tried" in printed
    assert "dropped" not in printed
    assert set(json.loads(file.read_text())["schedule"]) == {
        "groups",
        "keys",
        "stages",
        "overlap",
        "turns",
    }
    assert "too many keys" in cli(*tune, "--start", "groups=3,keys=256", env=EMULATED, status=2)


@pytest.mark.parametrize("spec", ["t5_bias", "chunked"])
def test_example_specs_generate_and_assemble(tmp_path, spec):
    narrow = tmp_path / "spec.toml"
    narrow.write_text('dtype = "bf16"\n' + (SPECS / f"{spec}.toml").read_text())
    cli("generate", narrow, "--target", "sm_80", "--no-cubins", "--emit", "ptx", "-o", tmp_path)
    kernels = [*tmp_path.glob("*_tile_*.ptx"), *tmp_path.glob("*_plain_*.ptx")]
    assert len(kernels) >= 3
    for kernel in kernels:
        assert "Compiling entry function" in assemble(kernel, "sm_90")


@pytest.mark.rehearsal
def test_the_gpu_check_runs_from_its_folder(tmp_path):
    folder, output = tmp_path / "folder", tmp_path / "output"
    packer = sys.executable, ROOT / "tools" / "gpu_check" / "pack.py"
    pack = *packer, sysconfig.get_python_version(), folder, "--candidates"
    assert "usage" in run(ROOT / "tools" / "gpu-check", folder, status=2)
    assert "not built for Python 3.1" in run(*packer, "3.1", folder, status=1)
    assert "the limit is 1" in run(*pack, "0", "--limit", "1", status=1)
    assert not folder.exists()
    folder.mkdir()
    (folder / "stale").touch()
    assert "holds something else" in run(*pack, "0", status=1)
    (folder / "binaries.tar.xz").touch()
    run(*pack, "1")
    assert not (folder / "stale").exists()
    packed = {*folder.iterdir(), folder / "__pycache__"}

    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\n[ "$2" != "$FAULTY" ] || kill -SEGV $$\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)
    env = EMULATED | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "STAND_IN_FIRST_GPU": "1",
        "PYTHONPATH": "",
    }

    def check(*flags, status=0, **variables):
        printed = run(
            sys.executable,
            folder / "check.py",
            *("--rehearse", "--budget", "36000"),
            "-o",
            output,
            *flags,
            env=env | variables,
            cwd=tmp_path,
            status=status,
        )
        assert "x cudnn" in printed
        assert set(folder.iterdir()) <= packed
        assert {f.name for f in output.iterdir()} == {"logs.tar.gz", "results.json", "tuning.jsonl"}
        with tarfile.open(output / "logs.tar.gz") as archive:
            logs = {entry.name: archive.extractfile(entry).read().decode() for entry in archive}
        return json.loads((output / "results.json").read_text()), logs, printed

    results, logs, _ = check()
    assert list(results["verdicts"])[:2] == ["prefill", "decode"]
    assert set(results["verdicts"].values()) == {"passed"}
    assert len(results["verdicts"]) == 18
    timed = {row["shape"] + row["target"]: set(row["attnc"]) for row in results["seconds"]}
    assert sum(each == {"default", "candidate0.so"} for each in timed.values()) == 6
    assert {"training", "layer", "layer step"} < {name.split(":")[0] for name in timed}
    assert "warp groups" in logs["python-sm_90a.log"]
    binaries = tmp_path / "binaries"
    shutil.unpack_archive(folder / "binaries.tar.xz", binaries)
    for binary in [binaries / "attnc_gpu_cases", *binaries.glob("*.so")]:
        needed = re.findall(r"NEEDED\s+(\S+?)\.so", run("objdump", "-p", binary))
        assert set(needed) <= {"libc", "libm", "ld-linux-x86-64"}
    results, _, _ = check("--parts", "memcheck", "racecheck", status=1, FAULTY="memcheck")
    assert results["verdicts"] == {"memcheck": "FAILED", "racecheck": "passed"}
    assert set(check("--budget", "0", status=2)[0]["verdicts"].values()) == {"not run"}

    # A candidate's illegal address costs only its own timings.
    faulty = {"STAND_IN_FAULTY_KERNEL": "candidate_groups"}
    results, _, printed = check("--parts", "tune-sm_90a-64", status=1, **faulty)
    assert "    FAILED: candidate0.so" in printed
    assert [set(row["attnc"]) for row in results["seconds"]] == [{"default"}]

    # Neither does a case's, or its hang, fail the cases after it.
    cases = sys.executable, folder / "cases.py"
    some = "OnGpu.ABadSlope*/cuda*"
    env |= {"ATTNC_CHECK_BINARIES": str(binaries)}
    printed = run(*cases, some, env=env | {"STAND_IN_FAULTY_KERNEL": "plain_d32"}, status=1)
    assert printed.endswith("these failed: OnGpu.ABadSlopeOrSinkMakesItsHeadNaN/cuda\n")
    assert printed.count("[       OK ]") == 4
    hangs = 'case $1 in *NaN/cuda:*) echo "[ RUN      ] ${1#*=}" | cut -d: -f1; exec sleep 99; esac'
    wrapper = "sh", "-c", hangs + '; exec "$0" "$1"'
    printed = run(*cases, "--patience", "10", some, *wrapper, env=env, status=1)
    assert printed.endswith("these failed: OnGpu.ABadSlopeOrSinkMakesItsHeadNaN/cuda\n")
    assert printed.count("[       OK ]") == 4

    # Timings in the emulator mean nothing, so a winner is planted.
    code = """if True:
        import json, winners
        times = {"attnc": {"default": 2, "candidate0.so": 1}, "dim": 64}
        kernels = {"sm_90": "decode", "sm_90a": "prefill"}
        rows = [times | {"target": target, "kernel": kernels[target]} for target in kernels]
        candidates = json.load(open("../binaries/candidates.json"))
        print(winners.tune(rows, candidates, "A GPU"), end="")"""
    (output / "tuning.jsonl").write_text(run(sys.executable, "-c", code, cwd=folder))
    flags = "--name", "demo", "--head-dim", "64", "--dtype", "f16", "--target", "sm_90a"
    assert (
        cli("generate", *flags, "--emit", "ptx", "--tuning", output / "tuning.jsonl", "-o", output)
        == ""
    )
    assert (output / "demo_tile_d64v64_f16_r16k32w1s2.ptx").exists()
    assert (output / "demo_groups_d64v64_f16_g2k176s2o1t1_sm_90a.ptx").exists()
