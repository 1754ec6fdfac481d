"""Builds small ONNX models, and runs them with and without attnc."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import attnc.onnxruntime

LOWEST = np.finfo(np.float32).min
MICROSOFT = "com.microsoft"


class Builder:
    """A method named after an operator adds that node. An array among its inputs is constant."""

    def __init__(self, opset=18, prefix="v"):
        self.opset, self.prefix = opset, prefix
        self.nodes, self.constants, self.inputs, self.feeds = [], [], [], {}

    def input(self, name, value, shape="open"):
        """By default the graph knows the input's rank, but none of its extents."""
        if value is None:
            return ""
        value = np.asarray(value)
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = [None] * value.ndim if shape == "open" else shape
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.feeds[name] = value
        return name

    def constant(self, value):
        if isinstance(value, str) or value is None:
            return value or ""
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        name = f"{self.prefix}_constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            name = f"{self.prefix}{len(self.nodes)}"
            names = [name, *(f"{name}_{i}" for i in range(1, outputs))]
            inputs = [self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(operator, inputs, names, name, **attributes))
            return name if outputs == 1 else names

        return add

    def graph(self, *outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, outputs, self.constants)

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)
        return model.SerializeToString()


def quiet_options(threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def theirs(model, feeds):
    return onnxruntime.InferenceSession(model, quiet_options()).run(None, feeds)


def ours(model, feeds, threads=1, **settings):
    return attnc.onnxruntime.session(model, quiet_options(threads), **settings).run(None, feeds)


def assert_same(actual, expected, tolerance=2e-5):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def check(model, feeds, fused=1, layers=None, tolerance=2e-5):
    """Checks that attnc takes that many attentions, and gives ONNX Runtime's results."""
    report = attnc.onnxruntime.inspect(model)
    assert (len(report.fused), report.left) == (fused, {})
    assert layers is None or len(report.layers) == layers
    results = ours(model, feeds)
    assert_same(results, theirs(model, feeds), tolerance)
    return results


def check_left(model, feeds, reason):
    report = attnc.onnxruntime.inspect(model)
    assert report.fused == []
    assert reason in next(iter(report.left.values()))
    assert_same(ours(model, feeds), theirs(model, feeds), 0)


def padding(lengths, keys, left=False):
    """Says which keys of each sequence are real."""
    real = np.arange(keys) < np.array(lengths)[:, None]
    return real[:, ::-1].copy() if left else real


def mutated(model, seed):
    """The model with one change near an attention: an order, an axis, a number or an output."""
    random = np.random.default_rng(seed)
    model = onnx.load_from_string(model)
    graph = model.graph
    del graph.value_info[:]
    softmax = next(i for i, node in enumerate(graph.node) if node.op_type == "Softmax")
    kinds = [["Transpose"], ["Softmax"], ["Mul", "Div"], ["MatMul"], ["MatMul", "Add", "Transpose"]]
    kind = seed % len(kinds)
    near = [node for node in graph.node[: softmax + 40] if node.op_type in kinds[kind]][-8:]
    node = near[random.integers(len(near))]
    if kind == 0:
        node.attribute[0].ints[:] = random.permutation(len(node.attribute[0].ints))
    elif kind == 1:
        del node.attribute[:]
        node.attribute.append(helper.make_attribute("axis", int(random.integers(-4, 4))))
    elif kind == 2:
        shape = [(), (1,), (1, 1, 1, 1), (2, 1, 1)][random.integers(4)]
        factor = random.uniform(-1, 1, shape).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(factor, "changed"))
        node.input[1] = "changed"
    elif kind == 3:
        node.input[:] = node.input[::-1]
    else:
        graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
    return model.SerializeToString()
