"""The attnc command, as its users meet it."""

import json
import signal
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support import (
    BUILD,
    COMMAND,
    NO_CACHE,
    ROOT,
    SPECS,
    cli,
    error,
    normal,
    positions,
    qkv,
    reference,
    run,
)


@pytest.fixture
def arrays(tmp_path):
    """The arguments of `attnc run`, with its inputs saved."""
    folder = tmp_path / "café files"
    folder.mkdir()
    for name, array in zip("qkv", qkv(), strict=True):
        np.save(folder / f"{name}.npy", array)
    flags = [word for name in "qkv" for word in (f"--{name}", folder / f"{name}.npy")]
    return folder, [*flags, "-o", folder / "out.npy"]


@pytest.mark.parametrize(
    "command", ["generate", "tune", "bench", "explain", "run", "layer", "info"]
)
def test_help(command):
    assert command in cli("--help")
    assert "--help" in cli(command, "--help")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "subcommand"),
        ("generate -o x", "SPEC"),
        ("generate --name a -o x", "--head-dim"),
        ("generate --name a;b --head-dim 8 -o x", "must be a letter"),
        ("generate --name a --head-dim 577 -o x", "577"),
        ("generate --name a --head-dim 8 --dtype f64 -o x", "'f64' is not a type"),
        ("generate --name a --head-dim 8 --target mips -o x", "unknown target 'mips'"),
        ("generate --name a --head-dim 8 --target arm64,avx2 -o x", "cannot share a library"),
        ("generate --name a --head-dim 8 --dtype i8 -o x", "'i8' is not a dtype"),
        ("bench --shape q=1", "needs d"),
        ("run --q a.npy", "required"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, message, tmp_path):
    assert message in cli(*arguments.split(), status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_info_and_a_forced_target():
    latent = "192 with value dimension 128, 256, 576 with value dimension 512"
    assert f"head dimensions: any, 32, 64, 80, 96, 128, {latent}" in cli("info")
    assert "chosen target: x86-64" in cli("info", env={"ATTNC_TARGET": "x86-64"})
    assert "ATTNC_TARGET" in cli("info", env={"ATTNC_TARGET": "avx9"}, status=1)


def test_generate_is_reproducible_and_needs_no_halide_to_run(tmp_path):
    flags = ["generate", "--name", "quickstart", "--head-dim", "72"]
    cli(*flags, "-o", tmp_path / "a", "--emit", "stmt,asm", "--depfile", tmp_path / "deps")
    run("taskset", "-c", "0", COMMAND, *flags, "-o", tmp_path / "b b", env=NO_CACHE)
    for name in ("quickstart.h", "libquickstart.a"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b b" / name).read_bytes()
    assert "zmm" in (tmp_path / "a" / "quickstart_avx512_prefill_d72v72_score.s").read_text()
    assert list((tmp_path / "a").glob("*.stmt"))
    assert "libquickstart.a:" in (tmp_path / "deps").read_text()

    program = tmp_path / "program"
    includes = ["-I", tmp_path / "a", "-I", ROOT / "runtime" / "include"]
    libraries = [
        tmp_path / "a" / "libquickstart.a",
        BUILD / "lib" / "libattnc.a",
        "-lstdc++",
        "-lm",
    ]
    strict = ["-std=gnu99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("cc", *strict, ROOT / "examples" / "quickstart.c", *includes, *libraries, "-o", program)
    assert "specialised for head dimension 72" in run(program)
    linked = (run("ldd", program) + run("nm", program)).lower()
    assert "halide" not in linked
    assert "llvm" not in linked


def test_a_bad_spec_is_located_and_writes_nothing(tmp_path):
    (tmp_path / "a.toml").write_text('name = "a"\nhead_dim = 8\nmaks = "k < q"\n')
    assert cli("generate", "a.toml", "-o", "out", cwd=tmp_path, status=1).startswith(
        "a.toml:3:1: error:"
    )
    assert "No such file" in cli("generate", "b.toml", "-o", "out", cwd=tmp_path, status=1)
    assert not (tmp_path / "out").exists()


def test_run_with_options(arrays):
    folder, flags = arrays
    p, j = positions(37, 53)
    np.save(folder / "mask.npy", j[0] % 3 > 0)
    cli(
        "run",
        *flags,
        "--causal",
        "--window",
        "20,-1",
        "--mask",
        folder / "mask.npy",
        "--scale",
        "0.2",
    )
    expected = reference(*qkv(), visible=(j <= p) & (p - j <= 20) & (j % 3 > 0), scale=0.2)
    assert error(np.load(folder / "out.npy"), expected) < 1e-5


def test_run_with_a_spec(arrays):
    folder, flags = arrays
    p, j = positions(37, 53)
    np.save(folder / "doc.npy", np.arange(53) // 20)
    cli("run", SPECS / "documents.toml", *flags, "--param", f"doc={folder / 'doc.npy'}")
    expected = reference(*qkv(), visible=(j <= p) & (p // 20 == j // 20))
    assert error(np.load(folder / "out.npy"), expected) < 1e-5


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_as_numpy_saves_it(arrays, version, dtype, order):
    folder, flags = arrays
    cli("run", *flags)
    expected = (folder / "out.npy").read_bytes()
    with (folder / "k.npy").open("wb") as file:
        np.lib.format.write_array(file, qkv()[1].astype(dtype, order), version)
    cli("run", *flags)
    assert (folder / "out.npy").read_bytes() == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "not a .npy file"),
        (lambda data: data.replace(b"<f4", b"<c8"), "'<c8'"),
        (lambda data: data.replace(b"<f4", b"<i4"), "type int"),
        (
            lambda data: data.replace(b"(2, 2, 53, 64), }      ", b"(9999999, 99999999, 1)}"),
            "truncated",
        ),
        (lambda data: data.replace(b"(2, ", b"(-2,"), "impossible shape"),
    ],
)
def test_a_broken_npy_is_named(arrays, damage, message):
    folder, flags = arrays
    (folder / "k.npy").write_bytes(damage((folder / "k.npy").read_bytes()))
    printed = cli("run", *flags, status=1)
    assert "k.npy: " in printed
    assert message in printed
    assert not (folder / "out.npy").exists()


def test_float64_beyond_float32_is_refused_but_in_a_mask(arrays):
    folder, flags = arrays
    np.save(folder / "mask.npy", np.full(53, np.finfo(np.float64).min))
    cli("run", *flags, "--mask", folder / "mask.npy")
    assert error(np.load(folder / "out.npy"), reference(*qkv(), scale=0)) < 1e-5
    np.save(folder / "v.npy", np.full(qkv()[2].shape, -1e39))
    assert "v.npy: element 0 does not fit" in cli("run", *flags, status=1)


def test_a_failed_write_keeps_the_old_output(arrays):
    folder, flags = arrays
    (folder / "out.npy").write_text("old")
    limited = 'trap "" XFSZ; ulimit -f 4; exec "$@"'
    printed = run("sh", "-c", limited, "sh", COMMAND, "run", *flags, status=1)
    assert "cannot write" in printed
    assert (folder / "out.npy").read_text() == "old"
    assert len(list(folder.iterdir())) == 4


def test_a_kill_in_the_middle_of_a_write_keeps_the_old_output(arrays):
    folder, flags = arrays
    (folder / "out.npy").write_text("old")
    (folder / "out.npy").chmod(0o600)
    run("sh", "-c", 'ulimit -f 4; exec "$@"', "sh", COMMAND, "run", *flags, status=-signal.SIGXFSZ)
    assert (folder / "out.npy").read_text() == "old"
    cli("run", *flags)
    assert (folder / "out.npy").stat().st_mode & 0o777 == 0o600


def test_files_that_belong_together_are_replaced_together(arrays, tmp_path):
    folder, flags = arrays
    assert "No space left" in cli("run", *flags, "--lse", "/dev/full", status=1)
    assert not (folder / "out.npy").exists()
    for full, old in (("a.h", "liba.a"), ("liba.a", "a.h")):
        (output := tmp_path / full).mkdir()
        (output / full).symlink_to("/dev/full")
        (output / old).write_text("old")
        generate = "generate", "--name", "a", "--head-dim", "4", "--target", "host", "-o", output
        assert "No space left" in cli(*generate, status=1)
        assert (output / old).read_text() == "old"
        assert len(list(output.iterdir())) == 2


def test_a_spec_and_its_tuning_as_other_editors_save_them(tmp_path):
    def generated(folder, rewrite):
        (tmp_path / folder).mkdir()
        for name in ("frozen.toml", "frozen.jsonl"):
            text = rewrite((ROOT / "tests" / "frozen" / "0.1" / name).read_text())
            (tmp_path / folder / name).write_bytes(text.encode())
        flags = "--tuning", "frozen.jsonl", "--target", "x86-64", "-o", "out"
        cli("generate", "frozen.toml", *flags, cwd=tmp_path / folder)
        return (tmp_path / folder / "out" / "libfrozen.a").read_bytes()

    def untidy(text):
        return "\ufeff" + text.replace("\n", " \r\n\r\n").replace("f32", "F32").replace(
            "bf16", "BF16"
        )

    assert generated("déjà vu", untidy) == generated("clean", lambda text: text)


@pytest.fixture
def layer(tmp_path):
    source = torch.nn.MultiheadAttention(48, 3, batch_first=True)
    weights = {
        "qkv.weight": source.in_proj_weight.data,
        "qkv.bias": source.in_proj_bias.data.normal_(),
        "proj.weight": source.out_proj.weight.data,
    }
    np.save(tmp_path / "x.npy", normal(2, 9, 48))
    save_file(weights, tmp_path / "w.safetensors")
    flags = ["layer", "--weights", "w.safetensors", "--input", "x.npy", "-o", "y.npy", "--heads"]
    return source, weights, lambda *rest, **options: cli(*flags, *rest, cwd=tmp_path, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_layer_matches_pytorch(layer, tmp_path, dtype):
    source, weights, run_layer = layer
    stored = {f"block.{name}": weight.to(dtype) for name, weight in weights.items()}
    save_file(stored, tmp_path / "w.safetensors", metadata={"format": "pt"})
    run_layer(3, "--no-causal")
    x = torch.from_numpy(normal(2, 9, 48)).double()
    assert error(np.load(tmp_path / "y.npy"), source.to(dtype).double()(x, x, x)[0]) < 1e-5


def test_safetensors_whose_data_is_not_aligned(layer, tmp_path):
    _, _, run_layer = layer
    run_layer(3)
    expected = (tmp_path / "y.npy").read_bytes()
    whole = (tmp_path / "w.safetensors").read_bytes()
    (size,) = struct.unpack_from("<Q", whole)
    moved = struct.pack("<Q", size + 1) + whole[8 : 8 + size] + b" " + whole[8 + size :]
    (tmp_path / "w.safetensors").write_bytes(moved)
    run_layer(3)
    assert (tmp_path / "y.npy").read_bytes() == expected


def test_layer_errors(layer, tmp_path):
    _, weights, run_layer = layer
    file = tmp_path / "w.safetensors"
    whole = file.read_bytes()
    assert "48, which is not divisible by the 5 heads" in run_layer(5, status=1)
    assert "--prefix" in run_layer(3, "--prefix", "h.0", status=1)
    file.write_bytes(whole[:-4])
    assert "w.safetensors: the file is truncated" in run_layer(3, status=1)
    file.write_bytes(struct.pack("<Q", 2**62) + whole[8:])
    assert "truncated" in run_layer(3, status=1)
    save_file({**weights, "proj.weight": weights["proj.weight"].int()}, file)
    assert "'proj.weight' has type I32" in run_layer(3, status=1)
    save_file({**weights, "kept_heads": torch.tensor([0, 2])}, file)
    assert "pruned MultiHeadAttention" in run_layer(3, status=1)
    file.write_bytes(whole)
    np.save(tmp_path / "x.npy", normal(2, 9, 47))
    assert "[2, 9, 47]" in run_layer(3, status=1)
    assert not (tmp_path / "y.npy").exists()


def test_bench_prints_an_object_for_each_shape():
    shapes = [
        "h=2,q=64,d=32,causal",
        "h=4,kvh=1,q=1,k=9000,d=64,cache=i8,page=16",
        "q=8,model=64,h=2",
    ]
    results = json.loads(cli("bench", "--json", "--threads", 1, "--shape", *shapes))
    assert [result["median_ms"] > 0 for result in results] == [True] * 3
    assert results[0]["shape"] == "b=1,h=2,kvh=2,q=64,k=64,d=32,dtype=f32,causal"
