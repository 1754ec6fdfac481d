"""The emulator, on kernels from another compiler, which would fail if it shared our mistakes."""

import ctypes

import numpy as np
import pytest
from ml_dtypes import bfloat16

import triton_kernels as kernels
from support import STAND_IN, error, normal, positions, reference

TYPES = {"fp16": (np.float16, 1e-3), "bf16": (bfloat16, 8e-3)}


def launch(kernel, grid, *arguments, ptx=None):
    """Returns why the driver refused, or None."""
    driver = ctypes.CDLL(str(STAND_IN))
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    values = [ctypes.c_void_p(a.ctypes.data) if hasattr(a, "ctypes") else a for a in arguments]
    values += [ctypes.c_void_p(), ctypes.c_void_p()]  # Triton's two scratch pointers
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (*grid, 1, kernel.threads, 1, 1, kernel.shared_bytes)
    status = (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuModuleLoadData(ctypes.byref(module), (ptx or kernel.ptx).encode())
        or driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.name.encode())
        or driver.cuLaunchKernel(function, *sizes, None, pointers, None)
    )
    reason = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.byref(reason))
    return reason.value.decode() if status else None


def multiply(name, edit=lambda ptx: ptx):
    kernel = kernels.build(
        kernels.product, f"*{name} *{name} *fp32 i32", 4, N=128, TILE=64, STEP=32
    )
    a, b = normal(192, 208).astype(TYPES[name][0]), normal(208, 128).astype(TYPES[name][0])
    c = np.full((192, 128), np.nan, np.float32)
    refusal = launch(kernel, (3, 2), a, b, c, ctypes.c_int(208), ptx=edit(kernel.ptx))
    return refusal or error(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("name", TYPES)
def test_a_product(name):
    assert multiply(name) < 1e-6


@pytest.mark.parametrize("name", TYPES)
def test_causal_attention(name):
    dtype, tolerance = TYPES[name]
    kernel = kernels.build(kernels.attention, f"*{name} " * 4 + "i32 fp32", 4, DIM=64, TILE=64)
    q, k, v = (normal(1, 2, 200, 64, seed=seed).astype(dtype) for seed in range(3))
    out = np.full_like(q, np.nan)
    scale = ctypes.c_float(np.log2(np.e) / 8)
    assert launch(kernel, (4, 2), q, k, v, out, ctypes.c_int(200), scale) is None
    queries, keys = positions(200, 200)
    assert error(out, reference(q, k, v, visible=keys <= queries)) < tolerance


def test_planted_faults_are_noticed():
    assert multiply("fp16", lambda ptx: ptx.replace(".trans", "")) > 0.5
    assert "no barrier" in multiply("fp16", lambda ptx: ptx.replace("bar.sync \t0;", ""))
    assert "in flight" in multiply("fp16", lambda ptx: ptx.replace("_group \t2;", "_group 3;"))
    assert "not emulated" in multiply("fp16", lambda ptx: ptx.replace("m16n8k16", "m16n8k8"))
