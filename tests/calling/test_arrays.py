"""Arrays of every kind, `out=`, empty arrays, and the memo of resolved calls."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tvmconv
from tvmconv import reference


def create_integers(*shape, dtype="float32"):
    """Small create_integers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


X, W, BIAS = create_integers(2, 5, 6, 4), create_integers(3, 3, 2, 6), create_integers(6)
Y = reference.conv2d(X, W, BIAS).astype("float32")


def copy_misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, "uint8"), 1)
    copy[...] = array
    return copy


def copy_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class DLPackWrapper:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


WRITEABLE_FORMS = {
    "plain": np.copy,
    "fortran": lambda a: a.copy("F"),
    "reversed": lambda a: a[::-1].copy()[::-1],
    "strided": lambda a: np.stack([a, a], -1)[..., 0],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": copy_misaligned,
}
FORMS = WRITEABLE_FORMS | {"read-only": copy_read_only, "dlpack": DLPackWrapper, "buffer": memoryview}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_input_forms(form):
    kernel = tvmconv.build(tvmconv.Conv2d(X.shape, W.shape, bias=True))
    for function in tvmconv.conv2d, kernel:
        y = function(form(X), form(W), form(BIAS))
        np.testing.assert_array_equal(y, Y, strict=True)
        assert type(y) is np.ndarray and y.flags.carray and y.ctypes.data % 64 == 0


@pytest.mark.parametrize("form", WRITEABLE_FORMS.values(), ids=WRITEABLE_FORMS)
def test_out_forms(form):
    out = form(np.zeros_like(Y))
    assert tvmconv.conv2d(X, W, BIAS, out=out) is out
    np.testing.assert_array_equal(out, Y)


@pytest.mark.parametrize("form", [np.copy, copy_read_only, DLPackWrapper])
def test_contiguous_arrays_are_not_copied(form):
    x, out = form(create_integers(2000, 5, 6, 4)), np.empty((2000, *Y.shape[1:]), "float32")
    tvmconv.conv2d(x, W, BIAS, out=out)
    tracemalloc.start()
    tvmconv.conv2d(x, W, BIAS, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_invalid_out_is_rejected_on_a_cached_call_too():
    memory = create_integers(X.size + Y.size)
    x = memory[: X.size].reshape(X.shape)
    tvmconv.conv2d(x, W, BIAS, out=memory[X.size :].reshape(Y.shape))
    before = memory.copy()
    for out, error, message in [
        (memory[X.size - 1 : -1].reshape(Y.shape), ValueError, "out overlaps x"),
        (copy_read_only(Y), ValueError, "read-only"),
        (Y.astype("float64"), TypeError, "out has dtype float64"),
        (Y[:1].copy(), ValueError, "out has shape"),
        (Y.tolist(), TypeError, "not list"),
        ((Y.copy(), Y.copy()), ValueError, "tuple of 2"),
        (np.lib.stride_tricks.as_strided(Y.copy(), strides=(0, 0, 0, 4)), ValueError, "broadcast"),
        (np.lib.stride_tricks.as_strided(Y.copy(), strides=(288, 24, 24, 4)), ValueError, "overlaps itself"),
        (DLPackWrapper(copy_read_only(Y)), ValueError, "read-only"),
        (np.ma.masked_all_like(Y), ValueError, "out has masked elements"),
    ]:
        with pytest.raises(error, match=message):
            tvmconv.conv2d(x, W, BIAS, out=out)
    np.testing.assert_array_equal(memory, before)


def test_out_may_interleave_with_an_input():
    interleaved = np.zeros((*X.shape, 2), "float32")
    interleaved[..., 0] = X
    tvmconv.max_pool2d(interleaved[..., 0], 2, stride=1, padding="SAME", out=interleaved[..., 1])
    np.testing.assert_array_equal(interleaved[..., 1], reference.max_pool2d(X, 2, stride=1, padding="SAME"))


def test_out_with_indices():
    expected = reference.max_pool2d(X, 2, return_indices=True)
    y, indices = np.empty(expected[0].shape, "float32"), np.empty(expected[0].shape, "int64")
    for out in y, (y, indices):
        actual = tvmconv.max_pool2d(X, 2, return_indices=True, out=out)
        assert actual[0] is y
        np.testing.assert_array_equal(actual, expected)
    assert actual[1] is indices
    x = X.copy()
    with pytest.raises(ValueError, match="out overlaps x"):
        tvmconv.max_pool2d_grad(y, x, 2, indices=indices, out=x)


def test_bfloat16():
    y = tvmconv.conv2d(*(copy_read_only(a.astype(ml_dtypes.bfloat16)) for a in (X, W, BIAS)))
    np.testing.assert_array_equal(y, Y.astype(ml_dtypes.bfloat16), strict=True)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in torch.float32, torch.bfloat16:
        x, w, bias = (torch.from_numpy(a).to(dtype) for a in (X.copy("F"), W, BIAS))
        out = torch.zeros(Y.shape, dtype=dtype)
        tvmconv.conv2d(x, w, bias, out=out)
        np.testing.assert_array_equal(out.float().numpy(), Y)
    with pytest.raises(TypeError, match=r"x must be.*detach"):
        tvmconv.conv2d(x.requires_grad_(), w, bias)


def test_weights_changed_in_place_are_seen():
    w = W.copy()
    tvmconv.conv2d(X, w, BIAS)
    w *= 2
    np.testing.assert_array_equal(tvmconv.conv2d(X, w, BIAS), 2 * Y - BIAS)


def test_the_memo_distinguishes_equal_values_of_different_types():
    stride = [1, 1]
    np.testing.assert_array_equal(tvmconv.conv2d(X, W, BIAS, stride=stride), Y)
    for valid, invalid in (1, True), (1, 1.0), ((1, 1), (1, True)), ([1, 1], [1.0, 1]), (np.uint8(1), np.True_):
        tvmconv.conv2d(X, W, BIAS, stride=valid)
        with pytest.raises(TypeError, match="stride"):
            tvmconv.conv2d(X, W, BIAS, stride=invalid)
    stride[0] = 2
    np.testing.assert_array_equal(tvmconv.conv2d(X, W, BIAS, stride=stride), Y[:, ::2])


def test_an_empty_batch():
    assert tvmconv.conv2d(X[:0], W, BIAS).shape == Y[:0].shape
    assert tvmconv.conv2d_grad_input(Y[:0], W, X[:0].shape).shape == X[:0].shape
    assert not tvmconv.conv2d_grad_filter(X[:0], Y[:0], W.shape, out=np.ones_like(W)).any()


def test_an_input_of_height_zero():
    x = X[:, :0]
    y = tvmconv.conv2d(x, W, BIAS, padding=2, activation="relu")
    np.testing.assert_array_equal(y, np.broadcast_to(BIAS.clip(0), (2, 2, 8, 6)), strict=True)
    assert tvmconv.conv2d_grad_input(y, W, x.shape, padding=2).shape == x.shape
    assert not tvmconv.conv2d_grad_filter(x, y, W.shape, padding=2, out=np.ones_like(W)).any()
    assert tvmconv.conv2d(x, W, padding="SAME").shape == (2, 0, 6, 6)
    y, indices = tvmconv.max_pool2d(x, 2, padding="SAME", return_indices=True)
    assert y.shape == indices.shape == (2, 0, 3, 4)
    assert tvmconv.max_pool2d_grad(y, x, 2, padding="SAME").shape == x.shape


def test_masked_elements_are_rejected():
    masked = np.ma.masked_greater(X, 2)
    for x in masked, list(masked), [list(image) for image in masked]:
        with pytest.raises(ValueError, match="x has masked elements"):
            tvmconv.conv2d(x, W, BIAS)
    np.testing.assert_array_equal(tvmconv.conv2d(np.ma.masked_greater(X, 3), W, BIAS), Y, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_jax_array_is_an_input_but_never_an_output(dtype):
    jnp = pytest.importorskip("jax.numpy")
    x, out = jnp.ones((1, 4, 4, 8), dtype), jnp.zeros((1, 2, 2, 8), dtype)
    assert (tvmconv.max_pool2d(x, 2) == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        tvmconv.max_pool2d(x, 2, out=out)
    assert not out.any()
