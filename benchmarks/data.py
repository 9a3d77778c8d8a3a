"""Seeded operands and expected results. Only the parent process imports this module, because it imports tvmconv."""

import numpy as np

from benchmarks.cases import Arrays, Case, get_keywords
from benchmarks.layers import Layer
from tvmconv import reference


def create_data(layer: Layer, direction: str, bias_relu: bool) -> Arrays:
    """Return seeded float32 operands for one NCHW image, with the float64 result as `expected`.

    A batch repeats this image, which does not change a library's time and keeps the reference fast.
    """
    rng = np.random.default_rng(0)

    def draw_array(*shape: int) -> np.ndarray:
        # Eight significant bits, so that every dtype represents the values exactly.
        return (rng.integers(-255, 256, shape) / 256).astype(np.float32)

    x, dy = draw_array(1, layer.cin, layer.h, layer.w), draw_array(1, layer.cout, *layer.output_size)
    options = get_keywords(Case(layer, direction, "NCHW", 1, bias_relu=bias_relu))
    if layer.family == "avgpool":
        if direction == "forward":
            return {"x": x, "expected": reference.avg_pool2d(x, **options)}
        return {"x": x, "dy": dy, "expected": reference.avg_pool2d_grad(dy, x, **options)}
    if layer.family == "maxpool":
        y, indices = reference.max_pool2d(x, return_indices=True, **options)
        if direction == "forward":
            return {"x": x, "expected": y}
        dx = reference.max_pool2d_grad(dy, x, indices=indices, **options)
        return {"x": x, "dy": dy, "indices": indices, "expected": dx}
    w = draw_array(layer.cout, layer.cin // layer.groups, *layer.window)
    if direction == "forward":
        operands = {"x": x, "w": w} | ({"bias": draw_array(layer.cout)} if bias_relu else {})
        return operands | {"expected": reference.conv2d(**operands, **options)}
    if direction == "input":
        return {"x": x, "w": w, "dy": dy, "expected": reference.conv2d_grad_input(dy, w, x.shape, **options)}
    return {"x": x, "w": w, "dy": dy, "expected": reference.conv2d_grad_filter(x, dy, w.shape, **options)}
