"""The C API's projection by itself, which only the provider uses."""

import ctypes

import numpy as np
import pytest

from support import BUILD, as_f64, error, normal

LIBRARY = ctypes.CDLL(str(BUILD / "lib" / "libattnc.so"))
LIBRARY.attnc_last_error.restype = ctypes.c_char_p
POINTER, COUNT = ctypes.c_void_p, ctypes.c_int64
DTYPES = {"float32": 1, "float16": 2, "int8": 4}


class Matrix(ctypes.Structure):
    _fields_ = (("data", POINTER), ("dtype", ctypes.c_int32), ("sizes", COUNT * 4))


def project(x, weight, y, rows):
    """Returns the error, if there is one."""
    steps = (stride // weight.itemsize for stride in weight.strides)
    matrix = Matrix(weight.ctypes.data, DTYPES[weight.dtype.name], (*weight.shape, *steps))
    made = POINTER()
    failed = LIBRARY.attnc_projection_create(ctypes.byref(matrix), None, ctypes.byref(made))
    data = (POINTER(None if each is None else each.ctypes.data) for each in (x, y))
    failed = failed or LIBRARY.attnc_projection_run(made, *data, COUNT(rows))
    LIBRARY.attnc_projection_destroy(made)
    return LIBRARY.attnc_last_error().decode() if failed else None


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (7, 33, 17), (300, 1100, 70)])
def test_it_writes_the_product_and_nothing_else(dtype, rows, depth, width):
    x, weight = normal(rows, depth, seed=1), normal(depth, width, seed=2).astype(dtype).T
    y = np.full((rows + 1, width), np.nan, np.float32)
    assert project(x, weight, y, rows) is None
    assert error(y[:rows], as_f64(x) @ as_f64(weight).T) < 1e-6
    assert np.isnan(y[rows]).all()


def test_a_wrong_argument_is_named():
    x = normal(2, 2)
    assert "weight is i8" in project(x, x.astype(np.int8), x.copy(), 2)
    assert "rows is -1" in project(x, x, x.copy(), -1)
    assert project(x, x, None, 2).startswith("y")
