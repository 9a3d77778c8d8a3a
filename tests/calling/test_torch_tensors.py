"""PyTorch tensors as inputs and as `out` of the NumPy functions."""

import numpy as np
import pytest

import tvmconv

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(MaskedTensor|data pointer).*")

INPUT_SHAPE, OUTPUT_SHAPE = (1, 4, 4, 8), (1, 2, 2, 8)


def create_negated(shape):
    return torch.complex(torch.ones(shape), torch.ones(shape)).conj().imag


def create_fake(shape):
    return torch._subclasses.FakeTensorMode().from_tensor(torch.ones(shape))


def create_masked(shape):
    return torch.masked.masked_tensor(torch.ones(shape), torch.zeros(shape, dtype=torch.bool))


def test_lazy_inputs_are_read_by_value():
    assert (tvmconv.max_pool2d(create_negated(INPUT_SHAPE), 2) == -1).all()
    assert (tvmconv.max_pool2d(torch.ones(INPUT_SHAPE, dtype=torch.bfloat16)._neg_view(), 2) == -1).all()
    assert (tvmconv.max_pool2d(torch._efficientzerotensor(INPUT_SHAPE), 2) == 0).all()


@pytest.mark.parametrize("create", [create_fake, create_masked, lambda s: torch._to_functional_tensor(torch.ones(s))])
def test_wrapper_tensors_are_rejected(create):
    with pytest.raises(TypeError, match=r"x is a .* dense tensor"):
        tvmconv.max_pool2d(create(INPUT_SHAPE), 2)
    with pytest.raises(TypeError, match=r"out is a .* dense tensor"):
        tvmconv.max_pool2d(torch.ones(INPUT_SHAPE), 2, out=create(OUTPUT_SHAPE))


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (create_negated, ValueError, "negated"),
        (torch._efficientzerotensor, ValueError, "zeroed"),
        (torch.inference_mode()(torch.ones), ValueError, "inference"),
        (lambda shape: torch.ones(shape, requires_grad=True), TypeError, "detach"),
    ],
)
def test_tensors_that_cannot_be_updated_in_place_are_rejected(create, error, message):
    out = create(OUTPUT_SHAPE)
    expected = out.clone()
    with pytest.raises(error, match=message):
        tvmconv.max_pool2d(torch.full(INPUT_SHAPE, 5.0), 2, out=out)
    assert torch.equal(out.clone(), expected)


def test_an_inference_tensor_is_writeable_in_inference_mode():
    with torch.inference_mode():
        out = torch.zeros(OUTPUT_SHAPE)
        tvmconv.max_pool2d(torch.ones(INPUT_SHAPE), 2, out=out)
    assert out.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_out_invalidates_a_saved_tensor(dtype):
    out, scale = torch.ones(OUTPUT_SHAPE, dtype=dtype), torch.ones(1, dtype=dtype, requires_grad=True)
    loss = (out * scale).sum()
    tvmconv.max_pool2d(torch.ones(INPUT_SHAPE, dtype=dtype), 2, out=out.transpose(1, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_tensor_of_a_tuple_gets_a_new_version():
    out = torch.zeros(OUTPUT_SHAPE), torch.zeros(OUTPUT_SHAPE, dtype=torch.int64)
    for version in 1, 2:
        tvmconv.max_pool2d(np.ones(INPUT_SHAPE, "float32"), 2, return_indices=True, out=out)
        assert [tensor._version for tensor in out] == [version, version]
