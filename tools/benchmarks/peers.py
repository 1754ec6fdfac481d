"""Each peer's attention, in every form that might be its fastest."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from problems import Problem
from timing import Contender, rotating

Entries = Iterator[tuple[str, Contender]]
Linear = Callable[[Tensor], Tensor]


def pytorch(problem: Problem) -> Entries:
    s = problem.shape

    def form(p: Problem) -> Contender:
        options: dict[str, Any] = {
            "is_causal": s.causal,
            "enable_gqa": p.shape.heads != p.shape.kv_heads,
        }
        sdpa = functools.partial(scaled_dot_product_attention, p.q, **options)
        return Contender(
            rotating([functools.partial(sdpa, k, v) for k, v in p.caches]),
            lambda out: out.reshape(problem.q.shape),
        )

    yield "PyTorch", form(problem)
    if s.heads != s.kv_heads:
        yield "PyTorch (ungrouped)", form(problem.ungrouped())


def pytorch_linears(weight: Tensor, rows: int) -> Iterator[tuple[str, Linear]]:
    """`linear` calls MKL, which on some AMD CPUs has half the speed of PyTorch's own oneDNN."""
    yield "PyTorch", functools.partial(linear, weight=weight)
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(weight, rows)
    yield (
        "PyTorch (oneDNN Linear)",
        lambda x: ops._linear_pointwise(x, weight, None, "none", [], ""),
    )


def _session(operator: str, inputs: dict[str, Any], outputs: list[str], **attributes: Any) -> Any:
    """A model of one operator. An input that is None is left out."""
    helper = onnx.helper
    domain = "" if operator == "Attention" else "com.microsoft"
    names = ["" if array is None else name for name, array in inputs.items()]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in inputs.items()
        if array is not None
    ]
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    ]
    node = helper.make_node(operator, names, outputs, domain=domain, **attributes)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], operator, declared, results), opset_imports=opsets, ir_version=11
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _bound(session: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
    """A call that reads and writes the arrays in place."""
    binding = session.io_binding()
    for name, array in inputs.items():
        if array is not None:
            binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call() -> Any:
        session.run_with_iobinding(binding)
        return outputs["y"]

    return call


def _packed(x: Tensor) -> Any:
    """[batch, length, heads * dim], as ONNX Runtime's own operators prefer."""
    return x.transpose(1, 2).flatten(2).contiguous().numpy()


def onnx_runtime(problem: Problem) -> Entries:
    s, plain = problem.shape, problem.ungrouped()

    def form(
        operator: str, p: Problem, feed: Callable[..., dict[str, Any]], **attributes: Any
    ) -> Contender:
        grouped = operator == "GroupQueryAttention"
        first = feed(*p.caches[0])
        session = _session(
            operator, first, ["y", "keys", "values"] if grouped else ["y"], **attributes
        )
        y = np.empty_like(first["q"])

        def bind(k: Tensor, v: Tensor) -> Any:
            caches = {"keys": k.numpy(), "values": v.numpy()} if grouped else {}
            return _bound(session, feed(k, v), {"y": y, **caches})

        def result(out: Any) -> Any:
            heads_first = (
                out if out.ndim == 4 else out.reshape(*out.shape[:2], -1, s.dim).swapaxes(1, 2)
            )
            return heads_first.reshape(problem.q.shape)

        return Contender(rotating([bind(k, v) for k, v in p.caches]), result)

    def standard(k: Tensor, v: Tensor) -> dict[str, Any]:
        return {"q": plain.q.numpy(), "k": k.numpy(), "v": v.numpy()}

    def multi_head(k: Tensor, v: Tensor) -> dict[str, Any]:
        return {**standard(k, v), "q": _packed(plain.q)}

    def grouped_query(k: Tensor, v: Tensor) -> dict[str, Any]:
        new = {"k": _packed(k[:, :, -s.queries :]), "v": _packed(v[:, :, -s.queries :])}
        lengths = {
            "last": np.full(s.batch, s.keys - 1, np.int32),
            "total": np.array([s.keys], np.int32),
        }
        return {"q": _packed(problem.q), **new, "past_k": k.numpy(), "past_v": v.numpy(), **lengths}

    causal = int(s.causal)
    yield "ONNX Runtime (Attention)", form("Attention", plain, standard, is_causal=causal)
    yield (
        "ONNX Runtime (MHA)",
        form(
            "MultiHeadAttention",
            plain,
            multi_head,
            num_heads=plain.shape.heads,
            unidirectional=causal,
        ),
    )
    if s.causal or s.queries == 1:
        yield (
            "ONNX Runtime (GQA)",
            form(
                "GroupQueryAttention",
                problem,
                grouped_query,
                num_heads=s.heads,
                kv_num_heads=s.kv_heads,
            ),
        )


def open_vino(problem: Problem) -> Entries:
    # Importing the package would also import its converter, which reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino  # noqa: PLC0415
    import openvino.opset13 as ops  # noqa: PLC0415

    p = problem.ungrouped()
    bf16 = p.shape.dtype == torch.bfloat16
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin this thread for every other contender too
    }

    def form(stored: torch.dtype) -> Contender:
        element = openvino.Type.bf16 if stored == torch.bfloat16 else openvino.Type.f32
        inputs = [ops.parameter(list(x.shape), element) for x in (p.q, *p.caches[0])]
        model = openvino.Model(
            [ops.scaled_dot_product_attention(*inputs, causal=p.shape.causal)], inputs
        )
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

        def bind(k: Tensor, v: Tensor) -> Any:
            tensors = [
                openvino.Tensor(x.to(stored).view(torch.uint8).numpy(), list(x.shape), element)
                for x in (p.q, k, v)
            ]
            return functools.partial(request.infer, tensors, share_inputs=True, share_outputs=True)

        return Contender(
            rotating([bind(k, v) for k, v in p.caches]),
            lambda out: torch.from_numpy(out[0]).view(stored).reshape(problem.q.shape),
        )

    yield "OpenVINO", form(p.shape.dtype)
    if bf16 and p.shape.queries > 1:
        yield "OpenVINO (f32 inputs)", form(torch.float32)


def one_dnn(problem: Problem) -> Entries:
    if not (path := os.environ.get("ATTNC_ONEDNN_PEER")):
        return
    library = ctypes.CDLL(path)
    library.create.restype = ctypes.c_void_p
    p = problem.ungrouped()
    s = p.shape
    sizes = (ctypes.c_int64 * 5)(s.batch, s.heads, s.queries, s.keys, s.dim)

    def address(x: Tensor | None) -> ctypes.c_void_p:
        return ctypes.c_void_p(None if x is None else x.data_ptr())

    def form(mask: Tensor | None) -> Contender | None:
        causal = s.causal and mask is None
        handle = ctypes.c_void_p(
            library.create(sizes, s.dtype == torch.bfloat16, causal, address(mask))
        )
        if not handle:
            return None
        out = torch.empty_like(p.q)
        calls = [
            functools.partial(library.run, handle, *map(address, (p.q, k, v, out)))
            for k, v in p.caches
        ]
        contender = Contender(rotating(list(calls)), lambda _: out.reshape(problem.q.shape))
        # The finalizer also keeps alive what the addresses point to.
        weakref.finalize(contender, lambda *_: library.destroy(handle), p, mask)
        return contender

    forms = {"oneDNN": form(None)}
    if s.causal:
        forms["oneDNN (dense mask)"] = form(torch.full((s.queries, s.keys), -torch.inf).triu(1))
    yield from ((name, contender) for name, contender in forms.items() if contender)


def all_peers(problem: Problem) -> dict[str, Contender]:
    """ONNX Runtime has no bf16 attention on the CPU."""
    single = problem.shape.dtype == torch.float32
    makers = [pytorch, one_dnn, open_vino, *([onnx_runtime] if single else [])]
    return {name: contender for make in makers for name, contender in make(problem)}
