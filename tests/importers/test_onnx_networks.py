"""Compiled ONNX models, on the patterns that other engines' graph optimisations have miscompiled."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import create_array, create_model

import tvmconv

X = create_array(1, 4, 6, 6)
CONSTANTS = {
    "w": create_array(4, 4, 3, 3),
    "bias": create_array(4),
    "scale": create_array(4, seed=1),
    "variance": abs(create_array(4, seed=2)) + 0.1,
    "matrix": create_array(144, 4),
    "padding": [0, 0, 1, 1, 0, 0, 1, 1],
    "cropping": [0, 0, -1, 1, 0, 0, 0, -1],
    "sizes": [1, 4, 3, 4],
}
NORMALIZE = "BatchNormalization(c, scale, bias, bias, variance)"
# Each model has the outputs y and, if it assigns one, z.
CASES = {
    "batch_norm_scales_the_bias": f"c = Conv(x, w, bias) y = {NORMALIZE}",
    "gemm_applies_beta_once": "f = Flatten(x) g = Gemm<alpha=2.0, beta=0.5>(f, matrix, bias) y = Add(g, scale)",
    "zero_pad_is_not_pool_padding": "a = Abs(x) n = Neg(a) p = Pad(n, padding) y = MaxPool<kernel_shape=[3, 3]>(p)",
    "negative_pad_crops": "p = Pad(x, cropping) y = Conv<pads=[1, 1, 1, 1]>(p, w)",
    "nearest_ties": 'y = Resize(x, "", "", sizes) z = Resize<nearest_mode="round_prefer_ceil">(x, "", "", sizes)',
    "shared_initializer": f"c = Conv(x, w) y = {NORMALIZE} r = Relu(x) z = Conv(r, w)",
    "output_inside_a_fusion": "z = Conv(x, w, bias) y = Relu(z)",
}


@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_network_matches_the_reference(body):
    model = create_model(body, {"x": X}, CONSTANTS, outputs="y z" if "z =" in body else "y")
    results = tvmconv.compile(model)(X)
    expected_results = ReferenceEvaluator(model).run(None, {"x": X})
    for actual, expected in zip(results if isinstance(results, tuple) else [results], expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_variance_does_not_cancel_around_a_large_mean():
    x = X + 1000
    model = create_model(
        "y = InstanceNormalization(x, one, zero)", {"x": x}, {"one": np.ones(4, "f"), "zero": np.zeros(4, "f")}
    )
    deviations = x - x.mean((2, 3), "float64", keepdims=True)
    np.testing.assert_allclose(tvmconv.compile(model)(x), deviations / deviations.std((2, 3), keepdims=True), atol=1e-3)


def test_average_pool_counts_the_padding_but_not_the_overhang():
    """ONNX's reference implementation counts the overhang too, unlike PyTorch and ONNX Runtime."""
    body = "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)"
    x = np.ones((1, 1, 4), "float32")
    np.testing.assert_allclose(tvmconv.compile(create_model(body, {"x": x}))(x).ravel(), [2 / 3, 1, 1 / 2], rtol=1e-6)
