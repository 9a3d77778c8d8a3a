"""Fast CPU kernels for grouped conv2d, depthwise conv2d and pooling, forward and backward, on Apache TVM."""

# Importing TVM takes seconds, which `tvmconv --help` and `--version` do not need.
lazy from tvmconv import autodiff, layers, reference, te, workloads  # noqa: F401
lazy from tvmconv.autodiff import gradient
lazy from tvmconv.compiler.configs import Config
lazy from tvmconv.compiler.kernel import Kernel, apply_history_best, build
lazy from tvmconv.compiler.network import Network, compile
lazy from tvmconv.exporting import export
lazy from tvmconv.numpy_api.functions import (
    avg_pool2d,
    avg_pool2d_grad,
    conv2d,
    conv2d_grad_filter,
    conv2d_grad_input,
    depthwise_conv2d,
    depthwise_conv2d_grad_filter,
    depthwise_conv2d_grad_input,
    max_pool2d,
    max_pool2d_grad,
)
lazy from tvmconv.runtime import get_num_threads, set_num_threads
lazy from tvmconv.tuning.run import tune
lazy from tvmconv.workloads import AvgPool2d, Conv2d, MaxPool2d, Workload

__all__ = [
    "AvgPool2d",
    "Config",
    "Conv2d",
    "Kernel",
    "MaxPool2d",
    "Network",
    "Workload",
    "apply_history_best",
    "avg_pool2d",
    "avg_pool2d_grad",
    "build",
    "compile",
    "conv2d",
    "conv2d_grad_filter",
    "conv2d_grad_input",
    "depthwise_conv2d",
    "depthwise_conv2d_grad_filter",
    "depthwise_conv2d_grad_input",
    "export",
    "get_num_threads",
    "gradient",
    "max_pool2d",
    "max_pool2d_grad",
    "set_num_threads",
    "te",
    "tune",
]
