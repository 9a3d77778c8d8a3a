import re

import numpy as np
import pytest
from harness import assert_correct, both_layouts, create_conv

import tvmconv


@both_layouts
def test_one_channel_is_vectorised_along_the_width(layout):
    op = create_conv(layout, 1, size=(37, 45), padding=1).grad_filter()
    assert_correct(op)
    assembly = tvmconv.build(op, target="x86-64-v3").source("asm")
    assert re.search(r"vfmadd\d+ps.*ymm", assembly)
    assert not re.search(r"vfmadd\d+ss", assembly)


def test_an_input_region_that_exceeds_the_scratch_limit_is_read_in_place():
    op = create_conv("NCHW", 19, 34, 1, size=(200, 70), window=(7, 1), stride=(5, 16), dilation=(6, 1), batch=1)
    assert_correct(op.grad_filter())


@both_layouts
@pytest.mark.parametrize(("batch", "size"), [(4_000_000, (1, 1)), (100_000, (6, 6)), (1, (1500, 1500))])
def test_a_sum_over_many_pixels_keeps_its_digits(layout, batch, size):
    op = create_conv(layout, 2, size=size, window=(1, 1), batch=batch).grad_filter()
    inputs = [np.full(operand.shape, value, "float32") for operand, value in zip(op.inputs, (0.1, 1), strict=True)]
    expected = float(np.float32(0.1)) * batch * np.prod(size)
    np.testing.assert_allclose(tvmconv.build(op)(*inputs), expected, rtol=2e-5)
