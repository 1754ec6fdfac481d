"""Checks llama.cpp's results with attnc's back end, which is too slow to build for tools/test."""

import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llama import ACTIVE, MODEL, PROGRAMS, THREADS, environment, run

TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0"}

# These programs read GGML_BACKEND_PATH only for a flag that names a device, as -ot does.
LOADING = "-t", THREADS, "-ot", "attnc=CPU"

# With q8_0 weights, ggml quantises each layer's input, and that magnifies any change of rounding.
# Its own two attentions then differ by 0.2% in perplexity.
EXACT_MODEL = MODEL.with_name("SmolLM2-135M-Instruct-f32.gguf")
# Debian and Ubuntu have this text, and it never changes.
TEXT = Path("/usr/share/common-licenses/GPL-3")


def report(passed: bool, text: str) -> bool:
    print("ok  " if passed else "FAIL", text, flush=True)
    return passed


def ggml_tests() -> bool:
    output, _ = run(
        "test-backend-ops", "test", "-b", "attnc", "-o", "FLASH_ATTN_EXT", with_attnc=True
    )
    cases = [
        line
        for line in output.splitlines()
        if "FLASH_ATTN_EXT(" in line and set(re.findall(r"type_[KV]+=(\w+)", line)) <= TYPES
    ]
    passed = sum("OK" in line for line in cases)
    declined = sum("not supported" in line for line in cases)
    text = f"test-backend-ops: of {len(cases)} cases, {passed} pass and {declined} are declined"
    return report(passed + declined == len(cases) and passed >= 0.9 * len(cases) > 0, text)


def perplexity() -> bool:
    def measure(*, with_attnc: bool, **variables: str) -> float:
        flags = *LOADING, "-m", EXACT_MODEL, "-f", TEXT, "-c", 1024, "--chunks", 4
        outputs = run("llama-perplexity", *flags, with_attnc=with_attnc, **variables)
        return float(re.findall(r"PPL = ([\d.]+)", "".join(outputs))[-1])

    own, results = measure(with_attnc=False), []
    for arithmetic, bound in (("f32", 0.001), ("i8", 0.005)):
        found = measure(with_attnc=True, ATTNC_ARITHMETIC=arithmetic)
        text = (
            f"perplexity with {arithmetic} permitted: {found} against {own}, {found / own - 1:+.3%}"
        )
        results.append(report(abs(found / own - 1) <= bound, text))
    return all(results)


def _complete(port: int, prompt: str) -> str:
    body = json.dumps({"prompt": prompt, "n_predict": 48, "temperature": 0}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/completion", body, timeout=120) as response:
        return str(json.load(response)["content"])


def _serve(prompts: list[str], *, with_attnc: bool) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    address = "--host", "127.0.0.1", "--port", port
    flags = *LOADING, "-m", MODEL, "-c", 4096, "-np", 2, "--kv-unified", *address
    with tempfile.NamedTemporaryFile() as file:
        command, log = [str(word) for word in (PROGRAMS / "llama-server", *flags)], Path(file.name)
        with subprocess.Popen(
            command, env=environment(with_attnc), stdout=file, stderr=file
        ) as process:
            try:
                deadline = time.monotonic() + 60
                while b"listening on" not in log.read_bytes():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"llama-server did not start:\n{log.read_text()}")
                    time.sleep(0.1)
                with ThreadPoolExecutor(len(prompts)) as pool:
                    texts = list(pool.map(_complete, [port] * len(prompts), prompts))
            finally:
                process.terminate()
        if (ACTIVE.encode() in log.read_bytes()) != with_attnc:
            raise SystemExit("llama-server did not use attnc as it should")
    return texts


def server() -> bool:
    """Two requests at once must each continue as they do without attnc."""
    prompts = ["The cat sat on the mat. " * 70 + "The cat", ", ".join(map(str, range(150)))]
    ours, theirs = (_serve(prompts, with_attnc=each) for each in (True, False))
    return report(
        ours == theirs, f"llama-server, two requests at once: {[text[:30] for text in ours]}"
    )


if __name__ == "__main__":
    results = [check() for check in (perplexity, server, ggml_tests)]
    raise SystemExit(0 if all(results) else 1)
