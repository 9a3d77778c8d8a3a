"""Workloads: frozen, validated descriptions of kernels, and the only owner of shape and padding rules."""

from tvmconv.workloads.average_pooling import AvgPool2d
from tvmconv.workloads.base import DerivedGradient, Gradient, Operand, Tensors, Workload, get_forward
from tvmconv.workloads.convolution import Conv2d, Conv2dGradFilter, Conv2dGradInput
from tvmconv.workloads.pooling import MaxPool2d, MaxPool2dGrad, MaxPool2dSelection
from tvmconv.workloads.tasks import CONV_TASKS, create_workload, from_description, get_tasks

__all__ = [
    "CONV_TASKS",
    "AvgPool2d",
    "Conv2d",
    "Conv2dGradFilter",
    "Conv2dGradInput",
    "DerivedGradient",
    "Gradient",
    "MaxPool2d",
    "MaxPool2dGrad",
    "MaxPool2dSelection",
    "Operand",
    "Tensors",
    "Workload",
    "create_workload",
    "from_description",
    "get_forward",
    "get_tasks",
]
