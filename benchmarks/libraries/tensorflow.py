"""TensorFlow's raw operators, called eagerly on tensors of its own."""

import os
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, reject_counted_overhang, require_support

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
import tensorflow as tf


def initialize_library(threads: int) -> str:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    return tf.__version__


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    require_support(case.layout == "NHWC" and case.layer.family != "grouped", "needs the oneDNN kernels of a graph")
    return prepare_raw_operator(case, data)


def prepare_raw_operator(case: Case, data: Arrays) -> PreparedCall:
    """Return a call whose `run` is a `partial` with keywords only."""
    require_support(not case.bias_relu, "one operator only")
    layer = case.layer
    x, dy = (tf.cast(case.create_batch(data[name]), case.dtype) if name in data else None for name in ("x", "dy"))
    options = {"strides": case.permute_to_layout(1, 1, *layer.stride), "padding": layer.named_padding or "EXPLICIT"}
    explicit = (
        [] if layer.named_padding else np.ravel(case.permute_to_layout((0, 0), (0, 0), *layer.read_padding)).tolist()
    )
    padding_options = {"explicit_paddings": explicit, "data_format": case.layout}
    if layer.is_pool:
        require_support(case.layout == "NHWC" and layer.channel_window == 1, "spatial NHWC pools only")
        require_support(layer.dilation == (1, 1), "no dilated pools")
        options["ksize"] = case.permute_to_layout(1, 1, *layer.window)
        if layer.family == "avgpool":
            return PreparedCall(_prepare_average_pool(case, x, dy, options), np.asarray)
        if case.direction == "forward":
            return PreparedCall(partial(tf.raw_ops.MaxPool, input=x, **options, **padding_options), np.asarray)
        # The indices determine where each gradient goes, so the padding only has to give the right shape.
        options["padding"] = layer.named_padding or "SAME"
        argmax = tf.constant(case.create_batch(data["indices"]) * layer.cin + np.arange(layer.cin))
        return PreparedCall(
            partial(tf.raw_ops.MaxPoolGradWithArgmax, input=x, grad=dy, argmax=argmax, **options), np.asarray
        )

    options |= padding_options | {"dilations": case.permute_to_layout(1, 1, *layer.dilation)}
    w, name = data["w"].transpose(2, 3, 1, 0), "Conv2D"
    if layer.family == "depthwise":
        require_support(layer.dilation == (1, 1), "the depthwise gradients ignore dilation")
        w, name = w.reshape(*layer.window, layer.cin, -1), "DepthwiseConv2dNative"
    w = tf.cast(w, case.dtype)
    if case.direction == "forward":
        return PreparedCall(partial(getattr(tf.raw_ops, name), input=x, filter=w, **options), np.asarray)
    if case.direction == "input":
        operator = getattr(tf.raw_ops, f"{name}BackpropInput")
        return PreparedCall(
            partial(operator, input_sizes=tf.shape(x), filter=w, out_backprop=dy, **options), np.asarray
        )
    operator = getattr(tf.raw_ops, f"{name}BackpropFilter")
    return PreparedCall(
        partial(operator, input=x, filter_sizes=tf.shape(w), out_backprop=dy, **options),
        lambda dw: np.reshape(dw, (*layer.window, -1, layer.cout)).transpose(3, 2, 0, 1),
    )


def _prepare_average_pool(case: Case, x: tf.Tensor, dy: tf.Tensor | None, options: dict[str, Any]) -> partial:
    layer = case.layer
    if not layer.averages_padding:
        require_support(layer.named_padding, "average pools take only SAME or VALID padding")
        if dy is None:
            return partial(tf.raw_ops.AvgPool, value=x, **options)
        return partial(tf.raw_ops.AvgPoolGrad, orig_input_shape=tf.shape(x), grad=dy, **options)

    # TensorFlow's divisor never includes padding, so the input takes a padded copy, and its gradient a cropped one.
    reject_counted_overhang(layer)
    paddings, options = tf.constant([(0, 0), *layer.read_padding, (0, 0)]), options | {"padding": "VALID"}
    if dy is None:
        return partial(lambda value: tf.raw_ops.AvgPool(value=tf.pad(value, paddings), **options), value=x)
    padded_shape, origin, shape = tf.shape(tf.pad(x, paddings)), paddings[:, 0], tf.shape(x)

    def compute_gradient(grad: tf.Tensor) -> tf.Tensor:
        return tf.slice(tf.raw_ops.AvgPoolGrad(orig_input_shape=padded_shape, grad=grad, **options), origin, shape)

    return partial(compute_gradient, grad=dy)
