"""All of MiniLM in ONNX Runtime: with attnc, as the file is, and after ONNX Runtime's optimiser."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from timing import OURS, Contender, Match, Matches

POSITIONS = 512
BATCHES = [(1, 12), (16, 128), (8, 256), (4, 512), (1, 2048)]


def _files(length: int) -> tuple[bytes, bytes]:
    """The model and its optimised form. For a longer input, its table of positions is repeated."""
    import onnx  # noqa: PLC0415
    from huggingface_hub import hf_hub_download  # noqa: PLC0415
    from onnxruntime.transformers.optimizer import optimize_model  # noqa: PLC0415

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in [*model.graph.initializer, *constants]:
        if tensor.dims == [1, POSITIONS]:
            longer: Any = np.arange(length)[None]
        elif tensor.dims[:1] == [POSITIONS]:
            longer = np.tile(onnx.numpy_helper.to_array(tensor), (length // POSITIONS, 1))
        else:
            continue
        tensor.CopyFrom(onnx.numpy_helper.from_array(longer, tensor.name))
    plain = model.SerializeToString()
    return plain, optimize_model(model, "bert", 12, 384, opt_level=0).model.SerializeToString()


def _feeds(batch: int, length: int) -> dict[str, Any]:
    """A batch's texts have evenly spaced lengths, from the whole down to half of it."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    real = np.arange(length) < np.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": ids * real, "attention_mask": real * 1, "token_type_ids": ids * 0}


def _matches(arithmetic: str | None, tolerance: float) -> Matches:
    import onnxruntime  # noqa: PLC0415

    import attnc.onnxruntime  # noqa: PLC0415

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    sessions: dict[str, Any] = {}
    for batch, length in BATCHES:
        if not sessions or length > POSITIONS:
            plain, optimised = _files(max(length, POSITIONS))
            sessions = {
                OURS: attnc.onnxruntime.session(plain, options, arithmetic),
                "ONNX Runtime": onnxruntime.InferenceSession(plain, options),
                "ONNX Runtime, optimised": onnxruntime.InferenceSession(optimised, options),
            }
        runs: dict[str, Callable[[], Any]] = {
            name: partial(session.run, None, _feeds(batch, length))
            for name, session in sessions.items()
        }
        yield Match(
            f"MiniLM, {batch} x {length} tokens",
            {name: Contender(run) for name, run in runs.items()},
            runs["ONNX Runtime"](),
            tolerance,
            arithmetic=arithmetic or "f32",
        )


def onnx() -> Matches:
    return _matches(None, 1e-5)


def i16_onnx() -> Matches:
    return _matches("i16", 2e-3)
