"""Times whole jobs on published models, with Transformers' "sdpa" and with attnc's layers."""

import argparse
import contextlib
import copy
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import attnc.torch

Run = Callable[[], Tensor]

PEER = "sdpa"
TOLERANCES = {"default": 1e-4, "i16": 2e-2}
"""On the relative error of a whole model's result, for each arithmetic."""

MINILM = hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = hf.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM2 = hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16


def _tokens(*shape: int) -> Tensor:
    return torch.randint(1000, 30000, shape)


def _texts(model: Any, count: int, shortest: int, longest: int) -> Run:
    """Their lengths are evenly spread. An embedding is the mean over a text's own tokens."""
    mask = torch.arange(longest) < torch.linspace(longest, shortest, count).round()[:, None]
    inputs = {"input_ids": _tokens(count, longest) * mask, "attention_mask": mask.long()}

    def run() -> Tensor:
        y: Tensor = model(**inputs)[0]
        return y if y.dim() == 2 else (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return run


def _speech(model: Any) -> Run:
    sound = torch.randn(1, 80, 3000)
    lengths = {"min_new_tokens": 64, "max_new_tokens": 64}
    return partial(model.generate, sound, language="en", task="transcribe", **lengths)


def _images(model: Any, count: int, size: int) -> Run:
    pixels = torch.randn(count, 3, size, size)
    return lambda: model(pixels)[0]


def _prompt(model: Any, length: int) -> Run:
    tokens = _tokens(1, length)
    return lambda: model(tokens, logits_to_keep=1).logits


def _generation(model: Any, length: int) -> Run:
    """The prompt is read once, and each run takes its new tokens back."""
    tokens = _tokens(1, length + 1)
    cache = model(tokens[:, :-1], logits_to_keep=1).cache
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def run() -> Tensor:
        out = model.generate(tokens, attention_mask=torch.ones_like(tokens), cache=cache, **options)
        cache.crop(-NEW_TOKENS)
        first: Tensor = out.logits[0]
        return first

    return run


def _training(model: Any) -> Run:
    tokens, labels = _tokens(4, 512), torch.randn(4)
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-5)

    @torch.enable_grad()
    def run() -> Tensor:
        loss: Tensor = model(tokens, labels=labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return run


@dataclass
class Job:
    title: str
    model: tuple[Any, str]
    prepare: Callable[[Any], Run]
    skip_padding: bool = False
    trains: bool = False
    """A model that trains is not fused, and runs under `enable`."""
    steps: int = 1


JOBS = {
    "query": Job(
        "MiniLM: one query of 12 tokens", MINILM, partial(_texts, count=1, shortest=12, longest=12)
    ),
    "embedding": Job(
        "MiniLM: 32 texts of 16 to 128 tokens, with `skip_padding`",
        MINILM,
        partial(_texts, count=32, shortest=16, longest=128),
        skip_padding=True,
    ),
    "reranking": Job(
        "A cross-encoder: 16 pairs of 64 to 256 tokens",
        RERANKER,
        partial(_texts, count=16, shortest=64, longest=256),
    ),
    "speech": Job(
        "whisper-base: 30 seconds, and 64 tokens",
        (hf.AutoModelForSpeechSeq2Seq, "openai/whisper-base"),
        _speech,
    ),
    "images": Job(
        "ViT-base: 2 images",
        (hf.AutoModelForImageClassification, "google/vit-base-patch16-224"),
        partial(_images, count=2, size=224),
    ),
    "large_image": Job(
        "DINOv2-small: 672 pixels",
        (hf.AutoModel, "facebook/dinov2-small"),
        partial(_images, count=1, size=672),
    ),
    "prompt": Job("SmolLM2-135M: a prompt of 2,048", SMOLLM2, partial(_prompt, length=2048)),
    "generation": Job(
        "SmolLM2-135M: a token after 2,048",
        SMOLLM2,
        partial(_generation, length=2048),
        steps=NEW_TOKENS,
    ),
    "long_generation": Job(
        "SmolLM2-135M: a token after 6,000",
        SMOLLM2,
        partial(_generation, length=6000),
        steps=NEW_TOKENS,
    ),
    "training": Job("MiniLM: a training step on 4 x 512 tokens", RERANKER, _training, trains=True),
}


@contextlib.contextmanager
def _clocked(modules: list[torch.nn.Module], trains: bool) -> Iterator[list[float]]:
    """The list sums to the time that is spent in the modules."""
    marks: list[float] = []

    def start(*_: Any) -> None:
        marks.append(-time.perf_counter())

    def stop(*_: Any) -> None:
        marks.append(time.perf_counter())

    with contextlib.ExitStack() as hooks:
        for each in modules:
            hooks.enter_context(each.register_forward_pre_hook(start))
            hooks.enter_context(each.register_forward_hook(stop))
            if trains:
                hooks.enter_context(each.register_full_backward_pre_hook(start))
                hooks.enter_context(each.register_full_backward_hook(stop))
        yield marks


def _repeat(run: Run) -> tuple[float, int]:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1:
        run()
        calls += 1
    return elapsed / calls, calls


def _sample(run: Run, modules: list[torch.nn.Module], trains: bool) -> tuple[float, float]:
    """The seconds of a job and of its attention modules. Hooks would slow a short job."""
    with _clocked(modules, trains) as marks:
        whole, calls = _repeat(run)
    return whole if calls == 1 else _repeat(run)[0], sum(marks) / calls


def _switched(run: Run, arithmetic: str | None) -> Tensor:
    with attnc.torch.enable(arithmetic):
        return run()


def _contenders(job: Job) -> dict[str, tuple[Run, list[torch.nn.Module]]]:
    auto, name = job.model
    plain = auto.from_pretrained(name, dtype=torch.float32, attn_implementation=PEER)
    contenders = {}
    for who in (PEER, *TOLERANCES):
        model, arithmetic = copy.deepcopy(plain), who if who == "i16" else None
        report = attnc.torch.fuse(model, arithmetic, skip_padding=job.skip_padding)
        if report.left:
            raise RuntimeError(f"{name} is not wholly fused: {report.left}")
        if who == PEER or job.trains:
            attnc.torch.unfuse(model)
        torch.manual_seed(0)
        run = job.prepare(model)
        if who != PEER and job.trains:
            run = partial(_switched, run, arithmetic)
        contenders[who] = run, [model.get_submodule(each) for each in report.fused]
    return contenders


def race(job: Job, rounds: int) -> dict[str, list[tuple[float, float]]]:
    contenders = _contenders(job)
    results = {who: run().double() for who, (run, _) in contenders.items()}
    # Dropout differs between the contenders, so the tests check training instead.
    for who, tolerance in () if job.trains else TOLERANCES.items():
        error = (results[who] - results[PEER]).norm() / results[PEER].norm()
        if not error <= tolerance:
            raise RuntimeError(f"attnc's {who} is off by {error:.2g} on {job.title}")
    samples: dict[str, list[tuple[float, float]]] = {who: [] for who in contenders}
    for _ in range(rounds):
        for who, (run, modules) in contenders.items():
            samples[who].append(_sample(run, modules, job.trains))
    return samples


def _row(job: Job, samples: dict[str, list[tuple[float, float]]]) -> str:
    theirs = samples[PEER]
    speedups = [
        statistics.median(a[part] / b[part] for a, b in zip(theirs, samples[who], strict=True))
        for part in (0, 1)
        for who in TOLERANCES
    ]
    milliseconds = 1e3 * statistics.median(whole for whole, _ in theirs) / job.steps
    share = statistics.median(attention / whole for whole, attention in theirs)
    cells = job.title, f"{milliseconds:,.1f}", f"{share:.0%}", *(f"{s:.2f}" for s in speedups)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark jobs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("error", "attnc leaves a call")
    print('| Job | "sdpa", ms | In attention | attnc | `i16` | Attention alone | `i16` |')
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.only:
        print(_row(JOBS[name], race(JOBS[name], arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
