"""Objects that are kept under $ATTNC_CACHE_DIR: what is reused, and that nothing shows it."""

import json
import re

import pytest

from support import NO_CACHE, cli

SPEC = "name = 'a'\nhead_dim = 8\nmask = 'k < q + n'\n[params]\nn = 1\n"


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Returns how many objects were compiled, and the library."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNC_CACHE_DIR", "cache")

    def run(spec, *flags, target="x86-64", env=None):
        (tmp_path / "spec.toml").write_text(spec)
        flags = *flags, "--target", target, "--progress", "-o", "out"
        counts = re.findall(r"Compiled (\d+) of", cli("generate", "spec.toml", *flags, env=env))
        (archive,) = (tmp_path / "out").glob("*.a")
        library = archive.read_bytes()
        archive.unlink()
        return int(counts[-1]) if counts else 0, library

    return run


def test_only_what_changed_is_compiled_and_the_bytes_are_the_same(generate, tmp_path):
    everything, library = generate(SPEC)
    assert generate(SPEC) == (0, library)
    assert generate(SPEC.replace("'a'", "'b'"))[0] == 0
    for old, new in (("k <", "k <="), ("n = 1", "n = 1.0"), ("mask", "score = 's * s'\nmask")):
        assert generate(SPEC.replace(old, new))[0] == 2  # one for each layout of the scores

    entry = {"format": 1, "machine": "any", "spec": "a", "spec_hash": "plain", "head_dim": 8}
    entry |= {"target": "x86-64", "kernel": "prefill", "schedule": {"weigh_rows": 2}}
    (tmp_path / "t.jsonl").write_text(json.dumps(entry))
    assert generate(SPEC, "--tuning", "t.jsonl")[0] == 1

    # Most of this library comes from objects that were compiled for another name and another spec.
    other = "name = 'other'\nhead_dim = 8\nbackward = true"
    reusing, afresh = generate(other), generate(other, env=NO_CACHE)
    assert reusing[0] <= afresh[0] - (everything - 2)
    assert reusing[1] == afresh[1]


def test_damage_is_mended_and_the_compilers_settings_count(generate, tmp_path):
    everything, library = generate(SPEC)
    cut, changed, replaced, other, *_ = (tmp_path / "cache" / "objects").iterdir()
    cut.write_bytes(cut.read_bytes()[:10])
    changed.write_bytes(changed.read_bytes()[:-1] + b"?")
    replaced.write_bytes(other.read_bytes())
    assert generate(SPEC) == (3, library)
    assert generate(SPEC)[0] == 0
    assert generate(SPEC, env={"HL_LLVM_ARGS": "-align-all-functions=6"})[0] == everything


def test_cuda_kernels_are_kept_and_follow_the_spec(generate):
    everything, library = generate(SPEC, "--no-cubins", target="sm_80")
    assert generate(SPEC, "--no-cubins", target="sm_80") == (0, library)
    compiled, changed = generate(SPEC.replace("k <", "k <="), "--no-cubins", target="sm_80")
    assert 0 < compiled < everything
    assert changed != library
