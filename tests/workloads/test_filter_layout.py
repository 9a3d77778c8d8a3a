import numpy as np
import pytest

import tvmconv
from tvmconv.verification import checking
from tvmconv.workloads import from_description


@pytest.mark.parametrize(
    ("layout", "filter_layout", "inputs"),
    [("NHWC", "OIHW", 1), ("NHWC", "OIHW", 4), ("NHWC", "OHWI", 4), ("NCHW", "HWIO", 4)],
)
def test_kernels_read_and_write_the_filter_in_its_layout(layout, filter_layout, inputs):
    sizes = {"H": 3, "W": 2, "I": inputs, "O": 16}
    conv = tvmconv.Conv2d(
        [{"N": 2, "H": 7, "W": 9, "C": 16}[axis] for axis in layout],
        [sizes[axis] for axis in filter_layout],
        padding=1,
        layout=layout,
        filter_layout=filter_layout,
    )
    for op in conv, conv.grad_input(), conv.grad_filter():
        arrays = checking.create_sample_inputs(op)
        checking.check_results(tvmconv.build(op)(*arrays), checking.compute_expected_outputs(op, arrays))
        assert from_description(*op.describe(), batch=2) == op


def test_a_transposed_filter_gives_the_same_result():
    op = tvmconv.Conv2d((1, 5, 5, 4), (6, 3, 3, 2), filter_layout="ohwi")
    x, w = checking.create_sample_inputs(op)
    np.testing.assert_allclose(tvmconv.build(op)(x, w), tvmconv.conv2d(x, w.transpose(1, 2, 3, 0)), atol=1e-5)


def test_default_filter_layout():
    op = tvmconv.Conv2d((1, 5, 5, 4), (3, 3, 2, 6), filter_layout="HWIO")
    assert op == tvmconv.Conv2d((1, 5, 5, 4), (3, 3, 2, 6))
    assert "filter_layout" not in op.describe()[1]
    with pytest.raises(ValueError, match="filter_layout must be one of"):
        tvmconv.Conv2d((1, 5, 5, 4), (3, 3, 2, 6), filter_layout="IOHW")
