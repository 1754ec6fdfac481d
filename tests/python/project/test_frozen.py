"""What users of each release wrote or saved, against this build."""

import re

import numpy as np
import pytest

import attnc
from support import BUILD, ROOT, cli, error, normal, positions, reference, run

HEADER = ROOT / "runtime" / "include" / "attnc" / "attnc.h"
RELEASES = sorted(ROOT.glob("tests/frozen/[0-9]*"))
LINK_SHARED = [f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lattnc", "-lm"]
# The changelog's upgrade steps that a release's client needs.
UPGRADES = {
    "0.1": [
        "-Dattnc_plan_backward_workspace_size(plan, size)="
        "attnc_plan_gradients_workspace_size(plan, &args, &gradients, size)"
    ]
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def test_the_symbol_list_is_the_header_and_what_is_exported():
    declared = set(re.findall(r"^ATTNC_API [^;(]*?(attnc_\w+)\(", HEADER.read_text(), re.MULTILINE))
    listed = set(re.findall(r"(attnc_\w+);", (ROOT / "runtime" / "exports.map").read_text()))
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", BUILD / "lib/libattnc.so")
    assert set(exported.split()) == listed == declared


@pytest.fixture
def client(release, tmp_path):
    flags = "-std=c99", "-Werror", f"-I{HEADER.parent}", *UPGRADES.get(release.name, [])
    run("cc", *flags, release / "client.c", *LINK_SHARED, "-o", tmp_path / "client")
    return tmp_path / "client"


def test_the_c_client(client, release):
    assert "attnc_stock" in run(client, cwd=release)


def test_this_release_has_its_samples():
    assert attnc.__version__.startswith(f"{RELEASES[-1].name}.")


@pytest.mark.parametrize(
    ("cpu", "target", "too_new"),
    [
        ("Haswell", "avx2", "avx512"),
        ("Haswell,-xsave", "x86-64", "avx2"),  # as where the system saves no AVX registers
        ("SandyBridge", "x86-64", "avx2"),
        ("Nehalem", "x86-64", "avx2"),
        ("qemu64", "x86-64", "avx512"),
    ],
)
def test_dispatch_on_older_cpus(client, release, cpu, target, too_new):
    emulated = "qemu-x86_64", "-cpu", cpu, client
    assert f"attnc_stock: {target} f32" in run(*emulated, cwd=release)
    assert "this CPU cannot run it" in run(
        *emulated, env={"ATTNC_TARGET": too_new}, cwd=release, status=1
    )


def test_the_spec_and_its_tuning(release, monkeypatch, recwarn):
    monkeypatch.setenv("ATTNC_TARGET", "x86-64")
    kernels = attnc.compile(release / "frozen.toml", tuning=release / "frozen.jsonl")
    assert [w for w in recwarn if "another machine" not in str(w.message)] == []
    q, k, v = normal(1, 2, 60, 8, seed=1), normal(1, 2, 60, 8, seed=2), normal(1, 2, 60, 4)
    doc, bias = np.arange(60) // 25, normal(2, 9)
    assert "default" not in kernels.describe(q, k, v, doc=doc, bias=bias)
    i, j = positions(60, 60)
    visible = (j <= i) & ((i - j < 5) | (j % 7 == 0)) & (doc[i] == doc[j])
    for soft, adjust in (
        (True, lambda s: 2 * np.tanh(s / 2)),
        (False, lambda s: s + bias[:, (i - j).clip(0, 8)]),
    ):
        actual = kernels.attention(q, k, v, soft=soft, doc=doc, bias=bias)
        assert error(actual, reference(q, k, v, visible=visible, adjust=adjust)) < 1e-5


def test_the_pruned_layer(release, tmp_path):
    weights, x, expected = (
        release / "pruned.safetensors",
        release / "x.npy",
        np.load(release / "y.npy"),
    )
    cli("layer", "--weights", weights, "--input", x, "-o", tmp_path / "y.npy")
    assert error(np.load(tmp_path / "y.npy"), expected) < 1e-5
    assert error(attnc.LayerWeights.load(weights).layer()(np.load(x)), expected) < 1e-5


def test_a_library_of_another_kernel_abi_is_refused(tmp_path):
    (source := tmp_path / "old.c").write_text("const unsigned old_library[64] = {1};")
    run("cc", "-shared", source, "-o", tmp_path / "libold.so")
    with pytest.raises(ValueError, match=r"generated for kernel ABI 1, .* generate it again"):
        attnc._native.Library.load(str(tmp_path / "libold.so"), "old_library")
