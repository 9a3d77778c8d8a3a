"""Fixtures and helpers shared by the tests of tvmconv.torch."""

from typing import NamedTuple

import pytest
import torch

from tvmconv.torch import runner
from tvmconv.workloads import Workload


@pytest.fixture(autouse=True)
def seed_and_use_one_thread():
    """On a loaded machine, OpenMP's spinning threads make small operations a hundred times slower."""
    torch.manual_seed(0)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


class KernelCall(NamedTuple):
    op: Workload
    arguments: tuple[torch.Tensor, ...]


@pytest.fixture
def kernel_calls(monkeypatch):
    """A list that receives every kernel call."""
    calls, get_function = [], runner.Runner.get_function

    def get_recording_function(self, batch):
        def record_call(*arguments):
            calls.append(KernelCall(self.op.with_batch(batch), arguments))
            get_function(self, batch)(*arguments)

        return record_call

    monkeypatch.setattr(runner.Runner, "get_function", get_recording_function)
    return calls


def create_depthwise_layer():
    return torch.nn.Conv2d(4, 4, 3, padding=1, groups=4)
