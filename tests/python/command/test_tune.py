"""attnc tune, and the commands that read its files. Which schedule wins is never asserted."""

import json
import re
import signal
import subprocess
import time

import pytest

import attnc
from support import COMMAND, SPECS, cli, error, qkv, reference

SHAPE = "q=40,d=24"


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A file made by two runs, and what the first printed."""
    path = tmp_path_factory.mktemp("tuning") / "my tuning.jsonl"
    printed = cli("tune", "--shape", "q=9,model=48,h=2", "--budget", "1s", "-o", path)
    cli("tune", "--shape", SHAPE, "q=2,d=24", "--budget", "6s", "--threads", "1", "-o", path)
    return path, printed


def test_runs_merge_into_one_sorted_file(tuned):
    path, printed = tuned
    assert re.search(r"default ms +best ms +gain +of peak", printed)
    assert "s left" in printed
    assert [e["kernel"] for e in entries(path)] == ["prefill", "decode", "projection"]
    for entry in entries(path):
        assert entry["format"] == 1
        assert f"CPU: {entry['machine']}\n" in cli("info")
        assert entry["measured"]["shapes"][0]["default_ms"] > 0
    assert list(path.parent.iterdir()) == [path]


def test_the_plan_says_whether_it_is_tuned(tuned, tmp_path):
    path, _ = tuned
    results = json.loads(cli("bench", "--shape", SHAPE, "q=40,d=8", "--tuning", path, "--json"))
    assert "tuned prefill schedule, tuned decode" in results[0]["kernel"]
    assert "default prefill schedule, default decode" in results[1]["kernel"]

    (spec := tmp_path / "mine.toml").write_text("name = 'mine'\nhead_dim = 24")
    kernels = attnc.compile(spec, tuning=path)
    q, k, v = qkv(dim=24)
    assert "tuned prefill" in kernels.describe(q, k, v)
    assert error(kernels.attention(q, k, v), reference(q, k, v)) < 1e-5


def test_the_backward_pass_has_a_schedule_of_its_own(tmp_path):
    shape, path = f"{SHAPE},backward", tmp_path / "backward.jsonl"
    cli("tune", "--shape", shape, "--budget", "1s", "--start", "sum_rows=3", "-o", path)
    (entry,) = entries(path)
    assert entry["kernel"] == "backward"
    assert "sum_vectors" in entry["schedule"]
    assert "tuned backward" in cli("bench", "--shape", shape, "--tuning", path)
    refusal = cli(
        "tune", SPECS / "softcap.toml", "--shape", "q=9,d=64,backward", "-o", path, status=1
    )
    assert "backward = true" in refusal


def test_another_machines_file_warns_or_is_skipped(tuned, tmp_path):
    foreign = tmp_path / "foreign.jsonl"
    foreign.write_text(json.dumps({**entries(tuned[0])[0], "machine": "Z80"}))
    flags = ["generate", "--name", "a", "--head-dim", "24", "--target", "host", "--tuning", foreign]
    printed = cli(*flags, "-o", tmp_path / "used", "--depfile", tmp_path / "deps")
    assert printed.startswith(f"{foreign}:1:1: warning:")
    assert "Z80" in printed
    assert str(foreign) in (tmp_path / "deps").read_text()
    assert cli(*flags, "-o", tmp_path / "skipped", "--this-machine-only") == ""
    used, skipped = ((tmp_path / name / "liba.a").read_bytes() for name in ("used", "skipped"))
    assert used != skipped
    foreign.write_text("")
    assert "warning: the file has no entries" in cli(*flags, "-o", tmp_path / "empty")


def test_a_saved_schedule_that_there_is_no_time_to_try_stays(tuned, tmp_path):
    entry = entries(tuned[0])[0]
    entry["schedule"]["item_rows"] = 1000
    (path := tmp_path / "saved.jsonl").write_text(json.dumps(entry))
    assert "so it stays" in cli("tune", "--shape", SHAPE, "--budget", "1ms", "-o", path)
    assert entries(path) == [entry]


def test_a_malformed_file_is_an_error_and_is_left_alone(tuned, tmp_path):
    text = tuned[0].read_text() + "{oops\n"
    (path := tmp_path / "bad.jsonl").write_text(text)
    generate = ["generate", "--name", "a", "--head-dim", "8", "-o", tmp_path / "out", "--tuning"]
    for command in (generate, ["tune", "--shape", SHAPE, "-o"]):
        assert cli(*command, path, status=1).startswith(f"{path}:4:2: error:")
    assert path.read_text() == text
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes(tmp_path, stop):
    path, journal = tmp_path / "t.jsonl", tmp_path / "t.jsonl.journal"
    command = ["tune", SPECS / "sliding_window.toml", "--shape", "q=40,d=64", "-o", path]
    with subprocess.Popen(
        [COMMAND, *command, "--budget", "1h", "--exhaustive"], stderr=subprocess.PIPE, text=True
    ) as first:
        while first.poll() is None and not (
            journal.exists() and journal.read_text().count("\n") > 2
        ):
            time.sleep(0.05)
        first.send_signal(stop)
        assert ("to resume" in first.communicate()[1]) == (stop == signal.SIGINT)
    done = journal.read_text().count("\n")
    assert f"resuming after {done} schedules" in cli(*command, "--budget", "1s", "--exhaustive")
    assert entries(path)[0]["measured"]["tried"] >= done
    assert not journal.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--budget", "soon"], 2, "--budget"),
        (["--budget", "0"], 2, "--budget"),
        (["--hold", "colour"], 2, "has the knob 'colour'"),
        (["--start", "colour=3"], 2, "has no 'colour'"),
        (["--start", "edge_rows=7"], 2, "must be a multiple of edge_rows"),
        ([SPECS / "softcap.toml"], 1, "has no kernel for"),
    ],
)
def test_bad_arguments(tmp_path, arguments, status, message):
    assert message in cli("tune", *arguments, "-o", tmp_path / "t", "--shape", SHAPE, status=status)
    assert not list(tmp_path.iterdir())


def test_an_array_param_must_be_given(tmp_path):
    command = ["tune", SPECS / "documents.toml", "--shape", "q=40,d=64", "-o", tmp_path / "t"]
    assert "--param doc=FILE.npy" in cli(*command, status=1)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_output_fails_before_tuning(tmp_path):
    printed = cli("tune", "--shape", SHAPE, "-o", tmp_path / "missing" / "t", status=1)
    assert printed.startswith("attnc: error: cannot write")
