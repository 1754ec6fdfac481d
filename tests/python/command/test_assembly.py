"""Reads generated x86-64 code for faults that cost speed or protection, but change no result."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

import pytest

from support import BUILD, cli, run


class Product(NamedTuple):
    """The busiest loop of `unit` has `instruction` once for each step of each accumulator."""

    target: str
    unit: str
    instruction: str  # A regular expression.
    rows: int
    vectors: int
    steps: int = 4


SPEC = """
name = "probe"
head_dim = 64
dtype = ["f32", "bf16"]
cache_dtype = ["i8", "q8_0", "q4_0"]
arithmetic = ["bf16", "i16", "i8"]
backward = true
"""

FMA = r"vfmadd\d+ps"

PRODUCTS = [
    Product("avx2", "prefill_d64v64_score", FMA, 6, 2),
    Product("avx2", "prefill_d64v64_weigh", FMA, 6, 2),
    Product("avx2", "projection_f32", FMA, 6, 2),
    Product("avx2", "projection_bf16", FMA, 6, 2),
    Product("avx2", "backward_d64v64_score", FMA, 6, 2),
    Product("avx2", "backward_d64v64_d_logits", FMA, 6, 2),
    Product("avx2", "backward_d64v64_d_query", FMA, 6, 2),
    Product("avx2", "backward_d64v64_d_key", FMA, 6, 2),
    Product("avx2", "backward_d64v64_d_value", FMA, 6, 2),
    Product("avx2", "decode_d64v64_f32_weigh", FMA, 4, 2, steps=8),
    Product("avx512", "prefill_d64v64_score", FMA, 6, 4),
    Product("avx512", "prefill_d64v64_weigh", FMA, 6, 4),
    Product("avx512", "projection_f32", FMA, 6, 4),
    Product("avx512", "projection_bf16", FMA, 6, 4),
    Product("avx512", "backward_d64v64_score", FMA, 6, 4),
    Product("avx512", "backward_d64v64_d_logits", FMA, 6, 4),
    Product("avx512", "backward_d64v64_d_query", FMA, 6, 4),
    Product("avx512", "backward_d64v64_d_key", FMA, 6, 4),
    Product("avx512", "backward_d64v64_d_value", FMA, 6, 4),
    Product("avx512", "decode_d64v64_f32_score", FMA, 4, 4, steps=2),
    Product("avx512", "decode_d64v64_f32_weigh", FMA, 4, 4, steps=2),
    Product("avx512", "decode_d64v64_bf16_weigh", FMA, 4, 4),
    *(
        Product(target, f"prefill_d64v64_in_{arithmetic}_{product}", *loop)
        for product in ("score", "weigh")
        for target, arithmetic, *loop in (
            ("avx2", "i16", "vpmaddwd", 6, 2, 1),
            ("avx512", "i16", "vpmaddwd", 6, 4, 1),
            ("avx512-vnni", "i16", "vpdpwssd", 6, 4),
            ("avx512-vnni", "i8", "vpdpbusd", 6, 4),
            ("avx512-bf16", "bf16", "vdpbf16ps", 6, 4),
        )
    ),
    *(
        Product("avx512-bf16", f"backward_d64v64_in_bf16_{product}", "vdpbf16ps", 6, 4)
        for product in ("score", "d_logits", "d_query", "d_key", "d_value")
    ),
    *(
        Product("avx512-vnni", f"decode_any_{cache}_in_i8_{product}", *loop)
        for cache in ("i8", "q8_0", "q4_0")
        for product, *loop in (("score", "vpdpbusd", 8, 1, 8), ("weigh", "vpdpwssd", 8, 2, 8))
    ),
    Product("avx512-bf16", "projection_bf16_in_bf16", "vdpbf16ps", 6, 4),
    Product("avx2", "projection_in_i16", "vpmaddwd", 6, 2, 1),
    Product("avx512", "projection_in_i16", "vpmaddwd", 6, 4, 1),
    Product("avx512-vnni", "projection_in_i16", "vpdpwssd", 6, 4),
    Product("avx512-vnni", "projection_in_i8", "vpdpbusd", 6, 4),
]

# What the first CPUs with each target's instructions had, in the names of GNU as.
SKYLAKE = "generic64+avx512f+avx512bw+avx512dq+avx512vl+fma+f16c+bmi+bmi2+lzcnt+popcnt+movbe+ibt"
OLDEST = {
    "avx512_vnni": f"{SKYLAKE}+avx512_vnni",
    "avx512_bf16": f"{SKYLAKE}+avx512_vnni+avx512_bf16",
}


def loops_of(assembly):
    """The code of each loop, less the loops inside it. LLVM's comments name a block's loop."""
    loops = defaultdict(str)
    for block in re.split(r"^(?=\.LBB|# %bb\.)", assembly, flags=re.MULTILINE):
        if "Loop Header" in block:
            loops[re.match(r"\.L(\w+)", block)[1]] += block
        elif inside := re.search(r"in Loop: Header=(\w+)", block):
            loops[inside[1]] += block
    return list(loops.values())


class Listing:
    """The loops of a product that have its instruction, on the target's widest registers."""

    def __init__(self, folder, product):
        name = f"probe_{product.target}_{product.unit}.s".replace("-", "_")
        register = "zmm" if product.target.startswith("avx512") else "ymm"
        self.pattern = re.compile(rf"^\t{product.instruction}\t.*%{register}", re.MULTILINE)
        self.loops = list(filter(self.pattern.search, loops_of((folder / name).read_text())))

    def most_in_a_loop(self):
        return max((len(self.pattern.findall(loop)) for loop in self.loops), default=0)

    def spills(self):
        """Moves of vectors to or from the stack. An address that is reloaded costs far less."""
        lines = "".join(self.loops).splitlines()
        return [s for s in lines if re.search("%[xyz]mm", s) and re.search("%rsp|Spill|Reload", s)]


def objects_without_cet(archive):
    _, *objects = run("readelf", "--notes", archive).split("File: ")
    assert objects
    return [notes for notes in objects if "IBT, SHSTK" not in notes]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assembly")
    (folder / "probe.toml").write_text(SPEC)
    targets = ",".join(sorted({product.target for product in PRODUCTS}))
    cli("generate", "probe.toml", "--target", targets, "--emit", "asm", "-o", ".", cwd=folder)
    return folder


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda p: f"{p.target}-{p.unit}")
def test_a_product_keeps_its_whole_tile_in_registers(generated, product):
    listing = Listing(generated, product)
    assert listing.most_in_a_loop() == product.rows * product.vectors * product.steps
    assert listing.spills() == []


def test_wide_heads_and_the_general_backward_pass_do_not_spill(tmp_path):
    spec = 'name = "probe"\nhead_dim = [128, "any"]\ndtype = ["f16"]\nbackward = true\n'
    (tmp_path / "probe.toml").write_text(spec)
    cli("generate", "probe.toml", "--target", "avx512", "--emit", "asm", "-o", ".", cwd=tmp_path)
    gradients = (f"backward_any_d_{each}" for each in ("query", "key", "value"))
    for unit in ("decode_d128v128_f16_weigh", *gradients):
        listing = Listing(tmp_path, Product("avx512", unit, FMA, 0, 0))
        assert listing.loops
        assert listing.spills() == [], unit


def test_a_smaller_tile_and_a_spill_are_noticed(tmp_path):
    # AVX2 has 16 registers, and these weighted values need 6 x 4 accumulators.
    schedule = {"score_rows": 4, "score_vectors": 1, "weigh_rows": 6, "weigh_vectors": 4}
    entry = {"format": 1, "machine": "any", "spec": "probe", "spec_hash": "plain"}
    entry |= {"target": "avx2", "kernel": "prefill", "head_dim": 64, "schedule": schedule}
    (tmp_path / "bad.jsonl").write_text(json.dumps(entry))
    command = "generate --name probe --head-dim 64 --target avx2 --tuning bad.jsonl --emit asm -o ."
    cli(*command.split(), cwd=tmp_path)
    score = Listing(tmp_path, Product("avx2", "prefill_d64v64_score", FMA, 4, 1))
    weighted_sum = Listing(tmp_path, Product("avx2", "prefill_d64v64_weigh", FMA, 6, 4))
    assert score.most_in_a_loop() == 4 * 1 * 4
    assert weighted_sum.spills()


def test_another_instruction_is_noticed(generated):
    assert Listing(generated, PRODUCTS[0]._replace(instruction="vmulpd")).most_in_a_loop() == 0


@pytest.mark.parametrize("target", OLDEST)
def test_kernels_that_are_compiled_for_zen_4_also_run_on_intel(generated, tmp_path, target):
    listings = list(generated.glob(f"probe_{target}_*.s"))
    assert listings
    for listing in listings:
        # Only the instructions go in, since the directives are LLVM's own.
        code = re.findall(r"^(?:\t[a-z].*|\.L\w+:)", listing.read_text(), re.MULTILINE)
        assemble = ("as", "-o", tmp_path / "out.o")
        run(*assemble, f"-march={OLDEST[target]}", input="\n".join([*code, ""]))
    refusal = run(*assemble, f"-march={SKYLAKE}", input="\n".join([*code, ""]), status=1)
    assert "not supported" in refusal


def test_every_object_has_the_cet_note(generated):
    assert objects_without_cet(generated / "libprobe.a") == []
    assert objects_without_cet(BUILD / "lib" / "libattnc.a") == []


def test_an_object_without_the_cet_note_is_noticed(generated, tmp_path):
    archive = tmp_path / "libprobe.a"
    archive.write_bytes((generated / "libprobe.a").read_bytes())
    run("ar", "x", archive, "probe_library.o", cwd=tmp_path)
    run("objcopy", "--remove-section=.note.gnu.property", "probe_library.o", cwd=tmp_path)
    run("ar", "r", archive, "probe_library.o", cwd=tmp_path)
    (unmarked,) = objects_without_cet(archive)
    assert "probe_library.o" in unmarked
