"""The PyTorch front end: replacements for `torch.nn.functional`'s functions, and `accelerate` for a whole model."""

from tvmconv.torch.functional import (
    avg_pool2d,
    conv1d,
    conv2d,
    conv_transpose1d,
    conv_transpose2d,
    max_pool1d,
    max_pool2d,
)
from tvmconv.torch.models import accelerate, restore, workloads
from tvmconv.torch.reporting import LayerReport, Report, report

__all__ = [
    "LayerReport",
    "Report",
    "accelerate",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "max_pool1d",
    "max_pool2d",
    "report",
    "restore",
    "workloads",
]
