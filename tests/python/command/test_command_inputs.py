"""The command understands each value, name and path that it is given, or refuses it."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from support import COMMAND, ROOT, cli, normal, run

RUN = "run", "--q", "x.npy", "--k", "x.npy", "--v", "x.npy", "-o", "y.npy"
LAYER = "layer", "--weights", "w", "--heads", 12, "--input", "x.npy", "-o", "y.npy"
PRUNE = "prune", "--weights", "w", "--heads", 12, "-o", "small"
GENERATE = "generate", "a.toml", "--target", "x86-64", "-o", "out"
WEIGHTS = {"qkv.weight": normal(72, 24), "proj.weight": normal(24, 24)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", normal(12, 24))
    save_file(WEIGHTS, "w")
    (tmp_path / "a.toml").write_text("name = 'a'\nhead_dim = 24\n")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_leading_zeros_do_not_mean_octal(folder):
    cli("prune", "--weights", "w", "--heads", "012", "--remove", "010,08,0xB", "-o", "small")
    assert attnc.LayerWeights.load("small").kept_heads == [0, 1, 2, 3, 4, 5, 6, 7, 9]
    cli(*RUN, "--window", "010,-01", "--q-offset", "011", "--threads", "08")
    x = normal(12, 24)[None, None]
    expected = attnc.attention(x, x, x, window=(10, None), q_offset=11)
    assert np.array_equal(np.load("y.npy"), expected[0, 0])
    assert "01000" not in cli("generate", "--name", "a", "--head-dim", "01000", "-o", "o", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*PRUNE, "--remove", ""), "--remove: '' is not an integer"),
        ((*PRUNE, "--remove", "1.5"), "'1.5' is not an integer"),
        ((*PRUNE, "--remove", 2**32), "--remove"),
        ((*RUN, "--q-offset", 10**20), "does not fit in 64 bits"),
        ((*RUN, "--scale", ""), "--scale: '' is not a number"),
        ((*RUN, "--scale", "0,5"), "'0,5' is not a number"),
        ((*RUN, "--scale", "1e39"), "does not fit in f32"),
        ((*RUN, "--softcap", "1e-60"), "does not fit in f32"),
        ((*RUN, "--mask", ""), "--mask: the value is empty"),
        ((*RUN, ""), "SPEC: the value is empty"),
        ((*RUN, "--lse", "./y.npy"), "two outputs"),
        ((*RUN, "--lse", "here/y.npy"), "two outputs"),
        ((*RUN, "a.toml", "--lse", "a.toml"), "the same file as the spec"),
        ((*LAYER[:-1], "here/w"), "the same file as --weights"),
        ((*GENERATE, "--depfile", "a.toml"), "the same file as the spec"),
        ((*GENERATE[:-1], "a\nb", "--depfile", "d"), "because of its '\\n'"),
        ((*GENERATE[:-1], "a;b", "--depfile", "d", "--depfile-for", "ninja"), "of its ';'"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(folder, arguments, message):
    (folder / "here").symlink_to(".")
    before = contents(folder)
    assert message in cli(*arguments, status=2)
    assert contents(folder) == before


def test_a_depfile_cannot_replace_the_library(folder):
    assert "two outputs" in cli(*GENERATE, "--depfile", "out/../out/a.h", status=2)
    assert not list((folder / "out").iterdir())


MODEL = "--model", "m"
TUNE = "tune", "--budget", "1ms"
FOR_MODEL = "generate", *MODEL, *GENERATE[2:]


@pytest.mark.parametrize(
    ("arguments", "output", "target"),
    [
        ((*RUN[:-1], "o"), "o", "x.npy"),
        ((*RUN, "--mask", "b.npy", "--lse", "o"), "o", "b.npy"),
        ((*LAYER[:-1], "o"), "o", "x.npy"),
        ((*LAYER, "--rotary", "halves", "--positions", "p.npy"), "y.npy", "p.npy"),
        ((*PRUNE, "--remove", 1), "small", "w"),
        (("layer", *MODEL, "--layer", 0, *LAYER[-4:]), "y.npy", "m/deep/first"),
        (("layer", *MODEL, "--layer", 0, *LAYER[-4:]), "y.npy", "m/deep/unused"),
        ((*FOR_MODEL, "--depfile", "o"), "o", "m/model.safetensors.index.json"),
        (FOR_MODEL, "out/libgpt2.a", "m/deep/first"),
        (GENERATE, "out/a.h", "a.toml"),
        ((*GENERATE, "--tuning", "t.jsonl"), "out/liba.a", "t.jsonl"),
        ((*TUNE, *MODEL, "-o", "o"), "o", "m/config.json"),
        ((*TUNE, "a.toml", "--shape", "q=9,d=24", "-o", "o"), "o.journal", "a.toml"),
        ((*TUNE, "a.toml", "--param", "a=p.npy", "--shape", "q=9,d=24", "-o", "o"), "o", "p.npy"),
    ],
)
def test_no_output_replaces_an_input(folder, arguments, output, target):
    for name in ("out", "m/deep"):
        (folder / name).mkdir(parents=True)
    np.save("b.npy", normal(12, 12))
    np.save("p.npy", np.arange(12))
    (folder / "t.jsonl").write_text("\n")
    shapes = {
        "attn.weight": (24, 72),
        "attn.bias": (72,),
        "proj.weight": (24, 24),
        "proj.bias": (24,),
    }
    tensors = {f"h.0.attn.c_{name}": normal(*shape) for name, shape in shapes.items()}
    save_file(tensors, "m/deep/first")
    save_file({"wte.weight": normal(2)}, "m/deep/unused")
    index = dict.fromkeys(tensors, "deep/first") | {"wte.weight": "deep/unused"}
    (folder / "m/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = {"model_type": "gpt2", "n_embd": 24, "n_head": 6, "n_layer": 1}
    (folder / "m/config.json").write_text(json.dumps(config))
    for link in (os.symlink, os.link)[: 1 if arguments[0] == "generate" else 2]:
        link(folder / target, output)
        before = contents(folder)
        assert "which would be lost" in cli(*arguments, status=2)
        assert contents(folder) == before
        (folder / output).unlink()


def test_output_that_cannot_be_printed_is_a_failure():
    assert "No space left" in run("sh", "-c", '"$0" info >/dev/full', COMMAND, status=1)


@pytest.mark.parametrize("prefix", ["", "h.1.attn."])
def test_tensors_of_the_layer_that_would_go_unused(prefix):
    cli(*LAYER)
    expected = np.load("y.npy")
    layer = WEIGHTS | {"bias": np.tri(8, dtype=bool)[None, None], "masked_bias": np.array(-1e4)}
    others = {f"h.10.attn.{name}": x for name, x in (WEIGHTS | {"gate": normal(3)}).items()}

    def save(**more):
        save_file({prefix + name: x for name, x in (layer | more).items()} | others, "w")

    save()
    assert "warning" not in cli(*LAYER, "--prefix", prefix)
    assert np.array_equal(np.load("y.npy"), expected)
    for name in ("q_norm.weight", "qkv.lora_A.weight", "qkv.weight.absmax", "bias"):
        save(**{name: normal(12, 8, 8)})
        assert f"'{prefix}{name}'" in cli(*LAYER, "--prefix", prefix, status=1)
        assert f"'{prefix}{name}'" in cli(*PRUNE, "--remove", 1, "--prefix", prefix, status=1)
    for bias in (normal(8, 8), np.tri(8) - np.tri(8, k=-3), np.zeros((8, 8))):
        save(bias=bias)
        assert f"'{prefix}bias'" in cli(*LAYER, "--prefix", prefix, status=1)
    save(**{"mlp.up.weight": normal(4), "norm": normal(4)})
    assert "'" + prefix + "norm'" in cli(*LAYER, "--prefix", prefix, "--ignore", "mlp", status=1)
    cli(*LAYER, "--prefix", prefix, "--ignore", "mlp,norm")
    assert np.array_equal(np.load("y.npy"), expected)


def test_python_refuses_unused_tensors_too():
    cli(*PRUNE, "--remove", 0)
    tensors = load_file("small") | {"bias": np.tri(8, dtype=bool)[None, None]}
    metadata = {"attnc_format": "1", "heads": "12", "kv_heads": "12", "head_dim": "2"}
    metadata["kept_heads"] = ",".join(map(str, range(1, 12)))
    save_file(tensors, "small", metadata)
    assert attnc.LayerWeights.load("small").kept_heads == list(range(1, 12))
    save_file(tensors | {"q_norm.weight": normal(2)}, "small", metadata)
    with pytest.raises(ValueError, match=r"small: .*q_norm\.weight"):
        attnc.LayerWeights.load("small")
    save_file(tensors, "small", metadata | {"head_dim": "4"})
    with pytest.raises(ValueError, match='head_dim is "4"'):
        attnc.LayerWeights.load("small")


@pytest.mark.parametrize("name", ["a:b;c=d e#f$g%h|m", "a:b;c=d e#f$g*i?j[k]l|m"])
def test_make_reads_the_paths_of_a_depfile(folder, name):
    (odd := folder / name).mkdir()
    spec = (folder / "a.toml").rename(odd / "a.toml")
    cli("generate", spec, "--target", "x86-64", "-o", odd, "--depfile", "rule")
    (folder / "Makefile").write_text("include rule\n%.a: ; @$(info $@ from $^)\n")
    # A goal with "=" cannot be given on Make's command line, so it is found by a wildcard.
    (folder / "goal").write_text("all: $(CURDIR)/*/liba.a\n")
    make = "make", "-s", "-f", "goal", "-f", "Makefile"
    assert run(*make) == ""
    os.utime(odd / "liba.a", (0, 0))
    assert run(*make) == f"{odd}/liba.a from {spec}\n"


def test_a_target_that_make_would_read_as_a_pattern_is_refused():
    flags = "--target", "x86-64", "-o", "a%b*c", "--depfile", "rule"
    assert "both '%' and a wildcard" in cli("generate", "a.toml", *flags, status=2)


def test_ninja_reads_the_paths_of_a_depfile(folder):
    (odd := folder / "a:b=c d#e$f%g").mkdir()
    spec = (folder / "a.toml").rename(odd / "a.toml")
    flags = "--depfile", "rule", "--depfile-for", "ninja"
    cli("generate", spec, "--target", "x86-64", "-o", odd, *flags)
    rule = "rule touch\n command = touch $out\n depfile = rule\n deps = gcc\nbuild stamp: touch\n"
    (folder / "build.ninja").write_text(rule)
    run("ninja")
    assert f"    {spec}\n" in run("ninja", "-t", "deps")


PROGRAM = """
#include <complex.h>
#include <math.h>
#include <stdio.h>
#include "math.h"
int main(void) {
  math_params params = math_default_params();
  math_set_SIZE_MAX(&params, 7);
  math_set_I(&params, 0.5f);
  int32_t fields[2];
  __builtin_memcpy(fields, &params, sizeof(fields));
  printf("%d %x %d %d\\n", fields[0], fields[1], params.isnan, isnan(NAN) && SIZE_MAX > 7);
}
"""


def test_names_that_c_has_too(folder):
    params = "SIZE_MAX = 1\nI = 2.0\nisnan = 3\ndefined = 4\np = 5\nx = 6\n"
    arrays = "attnc_i32_array = 'i32[]'\nlater = 'i32[]'\n"
    (folder / "a.toml").write_text(f"name = 'math'\nhead_dim = 4\n[params]\n{params}{arrays}")
    assert cli(*GENERATE) == ""
    (folder / "program.c").write_text(PROGRAM)
    flags = "-Iout", "-I", ROOT / "runtime" / "include", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
    for language in (("cc", "-std=c99"), ("c++", "-xc++")):
        run(*language, *flags, "program.c", "-o", "program")
        assert run("./program") == "7 3f000000 3 1\n"


@pytest.mark.parametrize(("name", "advice"), [("stdint", "-iquote"), ("m", "by its path")])
def test_a_name_that_hides_a_system_file_is_warned_of(folder, name, advice):
    assert advice in cli("generate", "--name", name, "--head-dim", 4, *GENERATE[2:])
    assert (folder / "out" / f"lib{name}.a").exists()
