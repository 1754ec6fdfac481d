"""attnc explain."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from support import SPECS, cli


def explain(*arguments):
    report = json.loads(cli("explain", *arguments, "--json"))
    assert report["skipped"] + report["full"] + report["mixed"] == pytest.approx(1)
    assert report["visible"] <= report["computed"] <= 1 - report["skipped"] + 0.05
    return report


def test_the_stock_kernels():
    assert explain("--shape", "q=300,d=64")["full"] == 1
    report = explain("--shape", "b=2,h=4,kvh=2,q=1000,k=3000,d=64,causal")
    assert report["visible"] == pytest.approx(np.tri(1000, 3000, 2000).mean())
    assert report["notes"] == []
    huge = explain("--shape", "b=8,h=32,q=65536,d=64,causal")
    assert huge["visible"] == pytest.approx(0.5, abs=0.02)
    assert "sample" in huge["notes"][0]
    assert "█" in cli("explain", "--shape", "q=1,k=9,d=8")
    assert "one shape" in cli("explain", "--shape", "q=9,d=8,model=8", status=2)


def test_documents_are_skipped_unless_they_are_interleaved(tmp_path):
    doc, picture = tmp_path / "doc.npy", tmp_path / "mask.svg"
    arguments = SPECS / "documents.toml", "--shape", "q=2048,d=64", "--param", f"doc={doc}"
    np.save(doc, np.arange(2048, dtype=np.int32) // 512)
    report = explain(*arguments, "-o", picture)
    assert report["visible"] == pytest.approx(4 * 512 * 513 / 2 / 2048**2)
    assert report["skipped"] > 0.7
    assert len(ElementTree.parse(picture).findall(".//{*}svg/{*}rect")) > 256

    np.save(doc, np.arange(2048, dtype=np.int32) // 512 + np.arange(2048, dtype=np.int32) % 2 * 9)
    assert "The analysis cannot skip" in cli("explain", *arguments)
    assert "would be lost" in cli("explain", *arguments, "-o", doc, status=2)
