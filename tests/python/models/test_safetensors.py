"""A safetensors file is valid, or not, as the format's own library says."""

import json
import random
import struct

import pytest
from safetensors import SafetensorError, safe_open

import attnc

CONFIG = {"model_type": "llama", "hidden_size": 2, "num_attention_heads": 1}
LAYER = ",".join(
    f'"layers.0.self_attn.{name}_proj.weight":'
    f'{{"dtype":"F32","shape":[2,2],"data_offsets":[{16 * n},{16 * n + 16}]}}'
    for n, name in enumerate("qkvo")
)
SPARE = '"dtype":"F32","shape":[1],"data_offsets":[64,68]'


def header(entry=f"{{{SPARE}}}", before=""):
    """Of a layer, and of a tensor that it does not need."""
    return f'{{{before}{LAYER},"x":{entry}}}'


def changed(*replacements):
    entry = SPARE
    for old, new in replacements:
        entry = entry.replace(old, new)
    return header(f"{{{entry}}}")


def verdicts(folder, text, size=68):
    path, data = folder / "model.safetensors", text.encode()
    path.write_bytes(struct.pack("<Q", len(data)) + data + bytes(size))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    theirs = ours = True
    try:
        safe_open(path, "numpy")
    except SafetensorError:
        theirs = False
    try:
        attnc.Layer.from_pretrained(folder, 0)
    except ValueError:
        ours = False
    return ours, theirs


HEADERS = [
    *(edge + header() for edge in ("", " ", "\r\n\t", "\ufeff", "\0", "\f")),
    *(header() + edge for edge in (" \n", "\0", "x", "{}")),
    *(changed(("F32", name)) for name in ("f32", "F33", "I32", "U32", "F16")),
    *(
        changed(("F32", name), ("[1]", f"[{count}]"))
        for name in ("BOOL", "F4", "F6_E2M3", "F8_E4M3", "F8_E8M0", "F8_E5M2FNUZ", "U16", "C64")
        for count in (2, 4, 5, 8, 9)
    ),
    *(changed(("[1]", s)) for s in ("[]", "1", "[1.0]", "[true]", "[-1,-1]", f"[{2**62 + 1}]")),
    *(changed(("[64,68]", s)) for s in ("[60,64]", "[68,64]", "[64,68,68]", "[64]", "[64.0,68]")),
    *(header(f"{{{SPARE},{more}}}") for more in ('"y":1,"y":2', '"shape":[1]', '"y":1e999')),
    *(header(f'{{{SPARE},"y":{"[" * depth}{"]" * depth}}}') for depth in (125, 126)),
    *(header(entry) for entry in ('["F32",[1],[64,68]]', '["F32",[1],[64,68],0]', "null", "{}")),
    changed(('"F32"', '{"F32":null}')),
    *(header(before=f'"__metadata__":{m},') for m in ("null", "{}", '{"a":"b"}', '{"a":1}', "[]")),
    header(before='"__metadata__":{},' * 2),
    header(before='"x":1,'),
    header(before=f'"x":{{{SPARE.replace("68", "72")}}},'),
    header(before=f'"y":{{{SPARE}}},'),
    *(header(before=f'"y":["U8",[0,{2**64 - 1}],[{at},{at}]],') for at in (0, 3, 16, 68, 69)),
    "[]",
    "",
]


def test_odd_headers_and_sizes(tmp_path):
    cases = [(text, 68) for text in HEADERS] + [(header(), 67), (header(), 69)]
    cases.append((changed(("[64,68]", "[68,72]")), 72))
    results = {case: verdicts(tmp_path, *case) for case in cases}
    assert [case for case, (ours, theirs) in results.items() if ours != theirs] == []
    assert set(results.values()) == {(True, True), (False, False)}


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_outside_the_layer(seed, tmp_path):
    draw = random.Random(seed)
    for _ in range(300):
        rest = list(f'"x":{{{SPARE}}},"__metadata__":{{"a":"b"}}}}')
        for _ in range(draw.randint(1, 2)):
            at = draw.randrange(len(rest))
            rest[at : at + draw.randint(0, 1)] = draw.choice(["", *'{}[]",: \\01-.e\0é'])
        ours, theirs = verdicts(tmp_path, text := f"{{{LAYER},{''.join(rest)}")
        assert ours == theirs, text
