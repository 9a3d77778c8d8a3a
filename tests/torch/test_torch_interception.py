"""Accelerated layers behave as stock ones under copying, pickling, modes, tracing and example inputs."""

import copy
import gc
import pickle
import random
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_setup import create_depthwise_layer

from tvmconv.torch import accelerate, gate, patches, report, restore, workloads


class ScaledConv(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1, groups=4)

    def forward(self, x):
        return F.conv2d(x, 2 * self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


def create_pool():
    return nn.MaxPool2d(3, 1, 1)


convolutions = pytest.mark.parametrize("create_layer", [create_depthwise_layer, ScaledConv])
layers = pytest.mark.parametrize("create_layer", [create_depthwise_layer, ScaledConv, create_pool])


def create_pair(create_layer):
    """Return an accelerated layer and a stock layer with equal parameters."""
    stock = create_layer()
    return accelerate(copy.deepcopy(stock)), stock


@pytest.fixture
def x():
    return torch.randn(2, 4, 8, 8)


@layers
def test_a_shallow_copy_uses_its_own_settings(create_layer, x, kernel_calls):
    layer, stock = create_pair(create_layer)
    layer_copy, stock_copy = copy.copy(layer), copy.copy(stock)
    layer_copy.stride = stock_copy.stride = 2, 2
    torch.testing.assert_close(layer_copy(x), stock_copy(x))
    restore(layer_copy)(x)
    torch.testing.assert_close(layer.forward(x), stock(x))
    assert len(kernel_calls) == 2


@convolutions
def test_a_data_parallel_replica_uses_its_own_parameters(create_layer, x, kernel_calls):
    replicas = [layer._replicate_for_data_parallel() for layer in create_pair(create_layer)]
    for replica in replicas:
        replica.weight, replica.bias = torch.ones(4, 1, 3, 3), torch.zeros(4)
    torch.testing.assert_close(replicas[0](x), replicas[1](x))
    assert len(kernel_calls) == 1


@layers
def test_a_deleted_layer_is_released_without_garbage_collection(create_layer, x):
    layer = accelerate(create_layer(), x)
    layer(x)
    gc.disable()
    try:
        reference = weakref.ref(layer)
        del layer
        assert reference() is None
    finally:
        gc.enable()


@convolutions
def test_parametrizations_added_and_removed_after_accelerate(create_layer, x, kernel_calls):
    layer, stock = map(parametrizations.weight_norm, create_pair(create_layer))
    with torch.no_grad():
        for candidate in layer, stock:
            candidate.parametrizations.weight.original0.mul_(3)
    torch.testing.assert_close(copy.deepcopy(layer)(x), stock(x))
    parametrize.remove_parametrizations(accelerate(restore(layer)), "weight")
    torch.testing.assert_close(layer(x), stock(x))
    assert len(kernel_calls) == 2


class NegatingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func in (F.conv2d, F.max_pool2d) else result


class NegatingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.convolution.default, torch.ops.aten.max_pool2d_with_indices.default):
            args = -args[0], *args[1:]
        return func(*args, **(kwargs or {}))


@layers
@pytest.mark.parametrize("mode", [NegatingFunctionMode, NegatingDispatchMode])
def test_modes_intercept_pytorchs_operator(create_layer, mode, x):
    layer, stock = create_pair(create_layer)
    with mode():
        actual, expected = layer(x), stock(x)
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, stock(x))
    assert report(layer)[""] == (False, "under a TorchFunctionMode or TorchDispatchMode")


def test_a_function_mode_applies_under_compile(x):
    layer, stock = create_pair(create_depthwise_layer)
    with NegatingFunctionMode():
        torch.testing.assert_close(torch.compile(nn.Sequential(layer), backend="aot_eager")(x), stock(x))


def test_a_compiled_model_follows_accelerate_and_restore(x, kernel_calls):
    model = accelerate(nn.Sequential(create_depthwise_layer()))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for prepare, call_count in (restore, 0), (accelerate, 1), (restore, 1):
        prepare(model)
        compiled(x)
        assert len(kernel_calls) == call_count


@layers
def test_a_default_device_keeps_the_kernels(create_layer, x, kernel_calls):
    layer, stock = create_pair(create_layer)
    with torch.device("meta"):
        actual = layer(x)
    torch.testing.assert_close(actual, stock(x))
    assert len(kernel_calls) == 1


@layers
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(create_layer, pre_dispatch, x):
    layer, stock = create_pair(create_layer)
    graph = make_fx(layer.requires_grad_(False), pre_dispatch=pre_dispatch)(torch.randn_like(x))
    torch.testing.assert_close(graph(x), stock(x))


@layers
def test_symbolic_trace(create_layer, x):
    layer, stock = create_pair(create_layer)
    for root in layer, nn.Sequential(layer):
        torch.testing.assert_close(torch.fx.symbolic_trace(root)(x), stock(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(stock)(x), stock(x))


def test_a_checkpoint_whose_forward_pass_alone_runs_under_a_mode(x):
    gradients = []
    for layer in create_pair(create_pool):
        with FlopCounterMode(display=False):
            y = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
        gradients += torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(*gradients)


def test_deterministic_mode_does_not_depend_on_earlier_calls(x, kernel_calls):
    layer = accelerate(create_depthwise_layer())
    layer(torch.randn(1, 4, 3, 3))
    torch.use_deterministic_algorithms(True)
    try:
        expected = copy.deepcopy(layer)(x)
        assert all(torch.equal(layer(x), expected) for _ in range(gate.COMPILE_THRESHOLD_CALLS + 1))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(kernel_calls) == gate.COMPILE_THRESHOLD_CALLS + 3


class StatefulLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("maximum", torch.zeros(0), persistent=False)
        self.register_buffer("total", torch.zeros(()))
        self.call_count, self.samples = 0, []

    def forward(self, x):
        self.scale.data.mul_(2)
        self.maximum.resize_(4).fill_(1)
        self.total = self.total + x.sum()
        self.call_count += 1
        self.samples.append(random.random())
        return x.relu_()


@pytest.mark.parametrize("run_example", [accelerate, workloads])
def test_an_example_input_changes_no_state(run_example, x):
    state = StatefulLayer()
    model = nn.Sequential(state, create_depthwise_layer())
    tensors, x_before, random_state = [*model.parameters(), *model.buffers()], x.clone(), random.getstate()
    run_example(model, x)
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert (state.scale, state.maximum.numel(), state.total, state.call_count, state.samples) == (1, 0, 0, 0, [])
    assert torch.equal(x, x_before)
    assert random.getstate() == random_state


def test_an_example_input_initialises_a_lazy_layer(x, kernel_calls):
    layer = accelerate(nn.LazyConv2d(4, 3, padding=1, groups=4), x)
    assert type(layer) is nn.Conv2d and layer.training
    torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias, padding=1, groups=4))
    assert len(kernel_calls) == 2


def test_workloads_does_not_change_which_sizes_are_compiled(x):
    layer = accelerate(create_depthwise_layer())
    workloads(layer, torch.randn(1, 4, 3, 3))
    layer(x)
    assert report(layer)[""].taken


def test_a_pickle_is_accelerated_in_a_new_process():
    script = """
import pickle, sys, torch
from tvmconv.torch.interception import get_dispatcher
layer = pickle.load(sys.stdin.buffer)
get_dispatcher(layer).recorded_workloads = ops = []
layer(torch.ones(2, 4, 8, 8))
assert len(ops) == 1
"""
    subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(accelerate(create_pool())), check=True, timeout=120
    )


@pytest.mark.parametrize(
    ("create_layer", "class_name", "attribute"),
    [
        (create_depthwise_layer, "ConvPatch", "_conv_forward"),
        (create_pool, "PoolPatch", "forward"),
        (ScaledConv, "SubclassPatch", "forward"),
    ],
)
def test_a_pickle_of_release_0_1_0_is_migrated(create_layer, class_name, attribute, x, kernel_calls):
    layer = create_layer()
    expected, attribute_names = layer(x), set(vars(layer))
    with pytest.MonkeyPatch.context() as context:  # Write the object graph and the names that 0.1.0 wrote.
        for name in class_name, "_refuse_scripting":
            context.setattr(patches, name, type(name, (), {"__module__": patches.__name__}))
        context.setattr(gate.Gate, "__reduce__", lambda _: (gate.Gate, (1,)))
        patch = getattr(patches, class_name)()
        vars(patch).update(layer=layer, gate=gate.Gate(), hidden=None)
        vars(layer).update({attribute: patch, "__prepare_scriptable__": patches._refuse_scripting})
        data = pickle.dumps(layer)
    loaded = pickle.loads(data)
    torch.testing.assert_close(loaded(x), expected)
    assert len(kernel_calls) == 1
    assert b"patches" not in pickle.dumps(loaded)
    assert set(vars(restore(loaded))) == attribute_names
