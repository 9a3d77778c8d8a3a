"""tvmconv's public NumPy functions, untuned, on ordinary arrays. Every call allocates its result.

The baseline runs this module on another checkout, so it may use only the public API.
"""

import os
from functools import partial

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

import tvmconv
from benchmarks.cases import Arrays, Case, get_keywords
from benchmarks.libraries import PreparedCall, require_support


def initialize_library(threads: int) -> str:
    os.environ["TVMCONV_TUNING_LOG"] = "none"
    tvmconv.set_num_threads(threads)
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        __cpu_features__["AVX512F"] = False  # The host target takes its features from NumPy.
    target = tvmconv.build(tvmconv.MaxPool2d((1, 2, 2, 1), 2)).target
    cpu = " ".join(map(str, [target.attrs["mcpu"], *target.attrs.get("mattr", [])]))
    return f"untuned, for {cpu}, from {os.path.dirname(tvmconv.__file__)}"


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    layer, options = case.layer, get_keywords(case)
    x, dy = (case.create_batch(data[name].astype(case.dtype)) if name in data else None for name in ("x", "dy"))
    if layer.family == "avgpool":
        require_support(hasattr(tvmconv, "avg_pool2d"), "this checkout has no avg_pool2d")
        if case.direction == "forward":
            return PreparedCall(partial(tvmconv.avg_pool2d, x, **options), np.asarray)
        return PreparedCall(partial(tvmconv.avg_pool2d_grad, dy, x, **options), np.asarray)
    if layer.is_pool and case.direction == "forward":
        return PreparedCall(partial(tvmconv.max_pool2d, x, **options), np.asarray)
    if layer.is_pool:
        indices = case.create_batch(data["indices"])
        return PreparedCall(partial(tvmconv.max_pool2d_grad, dy, x, indices=indices, **options), np.asarray)

    name = "depthwise_conv2d" if layer.family == "depthwise" else "conv2d"
    w = data["w"].astype(case.dtype)
    if case.layout == "NHWC":
        w = np.ascontiguousarray(w.transpose(2, 3, 1, 0))
        w = w.reshape(*layer.window, layer.cin, -1) if layer.family == "depthwise" else w
    if case.direction == "forward":
        bias = data["bias"].astype(case.dtype) if case.bias_relu else None
        return PreparedCall(partial(getattr(tvmconv, name), x, w, bias, **options), np.asarray)
    if case.direction == "input":
        return PreparedCall(
            partial(getattr(tvmconv, f"{name}_grad_input"), dy, w, case.input_shape, **options), np.asarray
        )

    def read_filter(dw: np.ndarray) -> np.ndarray:
        return dw.reshape(*layer.window, -1, layer.cout).transpose(3, 2, 0, 1) if case.layout == "NHWC" else dw

    return PreparedCall(partial(getattr(tvmconv, f"{name}_grad_filter"), x, dy, w.shape, **options), read_filter)
