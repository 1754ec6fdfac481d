"""The command among other processes: signals, and children that fail."""

import os
import signal
import subprocess
import time

import numpy as np
import pytest

from support import COMMAND, cli, normal

GENERATE = "generate", "a.toml", "--shared", "--target", "x86-64", "-o", "out"
RUN = "run", "--q", "x.npy", "--k", "x.npy", "--v", "x.npy", "-o", "y.npy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.delenv("ATTNC_CACHE_DIR")  # These tests need children that are compiling.
    (tmp_path / "a.toml").write_text("name = 'a'\nhead_dim = 4\n")
    np.save("x.npy", normal(3, 4))
    return tmp_path


def start(arguments, number, disposition=signal.SIG_DFL):
    return subprocess.Popen(
        [COMMAND, *arguments],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, disposition),  # noqa: PLW1509
    )


def wait_for(process, folder, pattern):
    while not list(folder.glob(pattern)):
        assert process.poll() is None
        time.sleep(0.005)


def test_a_failed_link_fails_when_sigchld_is_ignored(folder):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert "'false' failed" in cli(*GENERATE, env={"CC": "false"}, preexec_fn=ignore, status=1)
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "send", "number"),
    [
        (GENERATE, os.killpg, signal.SIGINT),
        (GENERATE, os.kill, signal.SIGHUP),
        ((*RUN, "a.toml"), os.killpg, signal.SIGINT),
        (("bench", "a.toml", "--shape", "q=9,d=4"), os.kill, signal.SIGTERM),
    ],
)
def test_a_signal_while_compiling_leaves_nothing(folder, arguments, send, number):
    before = sorted(folder.rglob("*"))
    with start(arguments, number) as process:
        wait_for(process, folder, "temporary/**/*.o")
        send(process.pid, number)
    assert process.returncode == -number
    assert sorted(folder.rglob("*")) == before


def test_a_signal_ends_the_linker(folder, monkeypatch):
    (folder / "linker").write_text("touch linking; exec sleep 600")
    monkeypatch.setenv("CC", "sh linker")
    with start(GENERATE, signal.SIGTERM) as process:
        wait_for(process, folder, "linking")
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert not list((folder / "temporary").iterdir())


def test_a_signal_while_writing_leaves_no_draft(folder):
    os.mkfifo("unread")
    with start((*RUN, "--lse", "unread"), signal.SIGINT) as process:
        wait_for(process, folder, ".attnc-*")
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.05)
    assert process.returncode == -signal.SIGINT
    assert not list(folder.glob(".attnc-*"))
    assert not (folder / "y.npy").exists()


def test_a_signal_that_was_ignored_stays_ignored(folder):
    with start(GENERATE, signal.SIGHUP, signal.SIG_IGN) as process:
        wait_for(process, folder, "temporary/*")
        os.killpg(process.pid, signal.SIGHUP)
    assert process.returncode == 0
    assert (folder / "out" / "liba.so").exists()
