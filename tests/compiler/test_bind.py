import copy
import pickle

import numpy as np
import pytest
from tvm import te

import tvmconv
from tvmconv import Conv2d
from tvmconv.verification.checking import create_sample_inputs

CONVOLUTIONS = [
    Conv2d((2, 9, 7, 68), (1, 1, 17, 140), bias=True, activation="relu"),
    Conv2d((2, 9, 7, 44), (3, 3, 44, 1), depthwise=True, padding="SAME", dtype="bfloat16"),
    Conv2d((2, 24, 7, 7), (40, 12, 3, 3), layout="NCHW", stride=2, padding=1),
    Conv2d((2, 6, 6, 9), (21, 3, 3, 3), filter_layout="OHWI", dtype="float64"),
]


@pytest.mark.parametrize("op", [*CONVOLUTIONS, CONVOLUTIONS[2].grad_input(), CONVOLUTIONS[2].grad_filter()])
def test_a_bound_kernel_keeps_a_copy_of_its_constants(op):
    kernel, (x, *constants) = tvmconv.build(op), create_sample_inputs(op)
    bound, expected = kernel.bind(*map(np.asfortranarray, constants)), kernel(x, *constants)
    copied = kernel.bind(*constants)
    for constant in constants:
        constant[...] = 0
    out = np.empty_like(expected)
    assert copied(x, out=out) is out
    for actual in bound(x), out:
        np.testing.assert_allclose(actual.astype("float64"), expected.astype("float64"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("pack", [False, True])
def test_an_explicit_config_gives_the_same_bits_at_any_batch(pack):
    op = CONVOLUTIONS[0]
    kernel, (x, w, bias) = tvmconv.build(op, config={"pack": pack, "chunk": 24}), create_sample_inputs(op)
    bound = kernel.bind(w.astype(">f4"), bias)
    for batch in 2, 1, 0:
        np.testing.assert_array_equal(bound(x[:batch]), kernel(x[:batch], w, bias), strict=True)


def test_a_constant_may_fix_a_symbolic_size():
    size = te.var("size")
    a, b = te.placeholder((size,), name="a"), te.placeholder((size,), name="b")
    bound = tvmconv.build(te.compute((size,), lambda i: a[i] - b[i]), [a, b]).bind(np.ones(3, "float32"))
    np.testing.assert_array_equal(bound(np.float32([1, 2, 3])), [0, 1, 2])
    with pytest.raises(ValueError, match="b has shape"):
        bound(np.ones(4, "float32"))


def test_bad_arguments_are_refused():
    kernel, (x, w, bias) = tvmconv.build(CONVOLUTIONS[0]), create_sample_inputs(CONVOLUTIONS[0])
    with pytest.raises(TypeError, match=r"after the first \(w, bias\), not 1 arrays"):
        kernel.bind(w)
    with pytest.raises(ValueError, match="w has shape"):
        kernel.bind(w[..., :8], bias)
    with pytest.raises(TypeError, match="bias has dtype float64"):
        kernel.bind(w, bias.astype("float64"))
    with pytest.raises(TypeError, match="takes 1 array, not 3"):
        kernel.bind(w, bias)(x, w, bias)


def test_a_kernel_can_be_copied_but_not_pickled():
    kernel = tvmconv.build(CONVOLUTIONS[0])
    for function in kernel, kernel.bind(*create_sample_inputs(CONVOLUTIONS[0])[1:]):
        assert copy.copy(function) is copy.deepcopy([function])[0] is function
        with pytest.raises(TypeError, match="pickle its workload"):
            pickle.dumps(function)
