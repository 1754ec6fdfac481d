"""The emulator, on kernels from another compiler, which would fail if it shared our mistakes."""

import ctypes
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import triton_kernels as kernels
from support import STAND_IN, error, normal, positions, reference

TYPES = {"fp16": (np.float16, 1e-3), "bf16": (bfloat16, 8e-3)}


def tensor_map(driver, array, settings):
    """The map of an array, and then the shape and the strides that Triton also passes."""
    room = np.zeros(192, np.uint8)
    stored = (ctypes.c_char * 128).from_buffer(room, -room.ctypes.data % 64)
    lists = (
        (ctypes.c_uint64 * 5)(*array.shape[::-1]),
        (ctypes.c_uint64 * 5)(*array.strides[-2::-1]),
        (ctypes.c_uint32 * 5)(*settings["block_size"][::-1]),
        (ctypes.c_uint32 * 5)(*[1] * 5),
    )
    data = ctypes.c_void_p(array.ctypes.data)
    assert not driver.cuTensorMapEncodeTiled(
        stored, 1, array.ndim, data, *lists, 0, settings["swizzle"], 0, 0
    )
    return [
        stored,
        *map(ctypes.c_int32, array.shape),
        *(ctypes.c_int64(n // 2) for n in array.strides),
    ]


def launch(kernel, grid, *arguments, ptx=None):
    """Returns why the driver refused, or None."""
    driver = ctypes.CDLL(str(STAND_IN))
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    values = [
        v for pair in zip(arguments, kernel.maps, strict=False) for v in tensor_map(driver, *pair)
    ]
    values += [
        ctypes.c_void_p(a.ctypes.data) if hasattr(a, "ctypes") else a
        for a in arguments[len(kernel.maps) :]
    ]
    values += [ctypes.c_void_p(), ctypes.c_void_p()]  # Triton's two scratch pointers
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (*grid, 1, kernel.threads, 1, 1, kernel.shared_bytes)
    status = (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(kernel.capability == 90))
        or driver.cuCtxSetCurrent(context)
        or driver.cuModuleLoadData(ctypes.byref(module), (ptx or kernel.ptx).encode())
        or driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.name.encode())
        or driver.cuFuncSetAttribute(function, 8, kernel.shared_bytes)
        or driver.cuLaunchKernel(function, *sizes, None, pointers, None)
    )
    reason = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.byref(reason))
    return reason.value.decode() if status else None


def multiply(name, edit=lambda ptx: ptx, capability=80, step=None):
    """With a `step`, TMA loads that much of the depth at a time. That decides the left swizzle."""
    function, factors = kernels.product, f"*{name} *{name}"
    if step:
        function, factors = (
            kernels.mapped_product,
            f"tensordesc<{name}[64,{step}]> tensordesc<{name}[{step},64]>",
        )
    kernel = kernels.build(
        function, f"{factors} *fp32 i32", 4, capability, N=128, TILE=64, STEP=step or 32
    )
    a, b = normal(192, 208).astype(TYPES[name][0]), normal(208, 128).astype(TYPES[name][0])
    c = np.full((192, 128), np.nan, np.float32)
    refusal = launch(kernel, (3, 2), a, b, c, ctypes.c_int(208), ptx=edit(kernel.ptx))
    return refusal or error(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("name", "capability", "step"),
    [
        ("fp16", 80, None),
        ("bf16", 80, None),
        ("fp16", 90, None),
        ("fp16", 90, 16),
        ("bf16", 90, 64),
    ],
)
def test_a_product(name, capability, step):
    assert multiply(name, capability=capability, step=step) < 1e-6


@pytest.mark.parametrize(
    ("name", "capability", "mapped"),
    [("fp16", 80, False), ("bf16", 80, False), ("bf16", 90, False), ("fp16", 90, True)],
)
def test_causal_attention(name, capability, mapped):
    dtype, tolerance = TYPES[name]
    size, function = (128, kernels.mapped_attention) if mapped else (64, kernels.attention)
    inputs = f"tensordesc<{name}[1,128,128]> " if mapped else f"*{name} "
    kernel = kernels.build(
        function, inputs * 3 + f"*{name} i32 fp32", 4, capability, size // 16, DIM=size, TILE=size
    )
    q, k, v = (normal(1, 2, 200, size, seed=seed).astype(dtype) for seed in range(3))
    out = np.full_like(q, np.nan)
    scale = ctypes.c_float(np.log2(np.e) / size**0.5)
    assert launch(kernel, (256 // size, 2), q[0], k[0], v[0], out, ctypes.c_int(200), scale) is None
    queries, keys = positions(200, 200)
    assert error(out, reference(q, k, v, visible=keys <= queries)) < tolerance


def test_planted_faults_are_noticed():
    assert multiply("fp16", lambda ptx: ptx.replace(".trans", "")) > 0.5
    assert "no barrier" in multiply("fp16", lambda ptx: ptx.replace("bar.sync \t0;", ""))
    assert "in flight" in multiply("fp16", lambda ptx: ptx.replace("_group \t2;", "_group 3;"))
    assert "not emulated" in multiply("fp16", lambda ptx: ptx.replace("m16n8k16", "m16n8k8"))


def test_planted_faults_on_hopper_are_noticed():
    def edited(pattern, replacement, step=16):
        return multiply("fp16", lambda ptx: re.sub(pattern, replacement, ptx), 90, step)

    # This descriptor has a swizzle of 64 bytes, where the copy made one of 32.
    outcome = edited("-4611685949707911168", str(-4611685949707911168 - 2**62))
    assert isinstance(outcome, str) or outcome > 0.5
    assert "in flight" in edited(r"wgmma.wait_group.sync.aligned 0;", "")
    assert "while a wgmma reads" in edited(
        r"wait_group.sync.aligned 1;", "wait_group.sync.aligned 2;"
    )
    assert "no wgmma.fence" in edited(r"wgmma.fence.sync.aligned;", "")
    assert "no proxy fence" in edited(r"fence.proxy.async.*;", "", None)
    assert "in flight" in edited(r"(complete, \[%r\d+\]), %r\d+", r"\1, 1")
    assert "deadlock" in edited(r"(expect_tx.*), 4096", r"\1, 4112")
