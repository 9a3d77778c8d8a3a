"""The kernels as XLA custom calls, which `jit`, `grad`, `vmap` and `scan` can transform."""

from tvmconv.jax.drop_in import conv_general_dilated
from tvmconv.jax.functions import avg_pool2d, conv2d, depthwise_conv2d, max_pool2d

__all__ = ["avg_pool2d", "conv2d", "conv_general_dilated", "depthwise_conv2d", "max_pool2d"]
