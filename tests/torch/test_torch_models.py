"""accelerate() on whole models."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_setup import create_depthwise_layer

import tvmconv
from tvmconv.compiler import kernel
from tvmconv.torch import accelerate, gate, report, restore, workloads
from tvmconv.torch.interception import get_dispatcher
from tvmconv.verification import checking


def pad_same(x, window, stride, value=0.0):
    extra = [max((math.ceil(size / stride) - 1) * stride + window - size, 0) for size in x.shape[-2:]]
    return F.pad(x, [side for size in reversed(extra) for side in (size // 2, size - size // 2)], value=value)


class PaddedSuperConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(pad_same(x, self.kernel_size[0], self.stride[0]))


class PaddedFunctionalConv(nn.Conv2d):
    def forward(self, x, gain=2.0):
        x = pad_same(x, self.kernel_size[0], self.stride[0])
        return F.conv2d(x, self.weight * gain, self.bias, stride=self.stride, groups=self.groups)


class PaddedMaxPool(nn.MaxPool2d):
    def forward(self, x):
        x = pad_same(x, self.kernel_size, self.stride, -math.inf)
        return F.max_pool2d(x, self.kernel_size, self.stride, (0, 0), self.dilation, self.ceil_mode)


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block."""

    def __init__(self, channels):
        expanded_channels = 2 * channels
        expand = (
            nn.Conv2d(channels, expanded_channels, 1, bias=False),
            nn.BatchNorm2d(expanded_channels),
            nn.ReLU6(inplace=True),
        )
        depthwise = (
            nn.Conv2d(expanded_channels, expanded_channels, 3, padding=1, groups=expanded_channels, bias=False),
            nn.BatchNorm2d(expanded_channels),
            nn.ReLU6(),
        )
        super().__init__(
            *expand, *depthwise, nn.Conv2d(expanded_channels, channels, 1, bias=False), nn.BatchNorm2d(channels)
        )

    def forward(self, x):
        return x + super().forward(x)


def create_network():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)
    body = InvertedResidual(8), nn.Conv2d(8, 8, 3, 2, groups=2), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


def create_subclassed_layers():
    return nn.Sequential(
        PaddedSuperConv(4, 4, 3, 2, groups=4), PaddedFunctionalConv(4, 4, 3, groups=2), PaddedMaxPool(3, 2)
    )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_matches_stock_pytorch(memory_format, kernel_calls):
    # In float32 a rounding difference eventually flips a ReLU or an argmax, and the two runs diverge.
    stock = create_network().double().to(memory_format=memory_format)
    x, labels = torch.randn(8, 3, 12, 12).double().contiguous(memory_format=memory_format), torch.arange(8) % 4
    loss_curves = []
    for model, prepare in (copy.deepcopy(stock), accelerate), (stock, restore):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)  # Created before accelerate.
        prepare(model)
        loss_curves.append([])
        for _ in range(50):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            loss_curves[-1].append(loss.item())
    assert len(kernel_calls) == 50 * 8
    assert loss_curves[0] == pytest.approx(loss_curves[1], rel=1e-8)
    assert loss_curves[0][-1] < loss_curves[0][0] / 2


def test_the_model_is_the_same_and_can_be_restored(kernel_calls):
    model, x, hooked_layers = create_network().eval(), torch.randn(2, 3, 12, 12), []
    model[4].register_forward_hook(lambda layer, *_: hooked_layers.append(layer))

    def get_identity():
        return [*map(id, model.parameters())], [*map(type, model.modules())], [*model.state_dict()], repr(model)

    before, attributes, expected = get_identity(), [set(vars(layer)) for layer in model.modules()], model(x)
    assert accelerate(accelerate(model)) is model
    torch.testing.assert_close(model(x), expected)
    assert (get_identity(), hooked_layers, len(kernel_calls)) == (before, [model[4]] * 2, 6)
    assert torch.equal(restore(model)(x), expected)
    assert len(kernel_calls) == 6
    assert [set(vars(layer)) for layer in model.modules()] == attributes


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_has_its_own_parameters(copy_model, kernel_calls):
    model, x = accelerate(nn.Sequential(create_depthwise_layer(), create_subclassed_layers())), torch.randn(2, 4, 8, 8)
    expected = model(x)
    model_copy = copy_model(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(model_copy(x), expected)
    assert len(kernel_calls) == 8


def test_subclasses_keep_their_behaviour(kernel_calls):
    stock, x = create_subclassed_layers(), torch.randn(2, 4, 8, 8, requires_grad=True)
    model = accelerate(copy.deepcopy(stock))
    results = [
        (y := candidate(x), torch.autograd.grad(y.sum(), [x, *candidate.parameters()])) for candidate in (model, stock)
    ]
    torch.testing.assert_close(*results)
    assert len(kernel_calls) == 8
    torch.testing.assert_close(model[1](x[..., :4, :4], gain=3.0), stock[1](x[..., :4, :4], gain=3.0))


def test_a_forward_that_another_library_set_is_kept(kernel_calls):
    layer, x = create_depthwise_layer(), torch.randn(2, 4, 8, 8)
    layer.forward = wrapper = lambda x: -nn.Conv2d.forward(layer, x)
    expected = layer(x)
    torch.testing.assert_close(accelerate(layer)(x), expected)
    assert len(kernel_calls) == 1
    assert restore(layer).forward is wrapper


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode, kernel_calls):
    layer, x = nn.Conv2d(4, 4, (2, 3), padding="same", groups=4, padding_mode=mode), torch.randn(2, 4, 6, 6)
    expected = layer(x)
    torch.testing.assert_close(accelerate(layer)(x), expected)
    assert len(kernel_calls) == 1


def test_compile_and_export(kernel_calls):
    stock, x = (
        nn.Sequential(create_depthwise_layer(), create_subclassed_layers(), nn.MaxPool2d(2)),
        torch.randn(2, 4, 8, 8),
    )
    model = accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), stock(x))
    assert len(kernel_calls) == 5
    exported = torch.export.export(model, (x,))
    assert "tvmconv" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(x), stock(x))


def test_report():
    layers = {
        "dense": nn.Conv2d(128, 128, 1),
        "volume": nn.Conv3d(4, 4, 1),
        "meta": create_depthwise_layer().to("meta"),
    }
    model = accelerate(
        nn.ModuleDict(
            {
                **layers,
                "complex": nn.Conv2d(4, 4, 1, groups=2, dtype=torch.cfloat),
                "depthwise": create_depthwise_layer(),
            }
        )
    )
    model["complex"](torch.ones(1, 4, 2, 2, dtype=torch.cfloat))
    assert report(model) == {
        "dense": (False, "a dense convolution that PyTorch runs as fast"),
        "volume": (False, "there is no kernel for Conv3d"),
        "meta": (False, "not on the CPU"),
        "complex": (False, "there is no kernel for complex64"),
        "depthwise": (True, "a depthwise convolution"),
    }
    assert str(report(model)).endswith("tvmconv  a depthwise convolution\n1 of 5 layers taken")
    assert report(restore(model))["depthwise"] == (False, "not accelerated")


def test_an_example_compiles_ahead_and_changes_nothing():
    model, x = nn.Sequential(create_network(), nn.Dropout()), torch.randn(2, 3, 12, 12)
    model[0][3][1].eval()
    state, modes = copy.deepcopy(model.state_dict()), [layer.training for layer in model.modules()]
    generator = torch.get_rng_state()
    kernel.clear_caches()
    accelerate(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)
    miss_count = kernel._build_workload_kernel.cache_info().misses
    model(torch.randn(5, 3, 12, 12)).sum().backward()
    assert kernel._build_workload_kernel.cache_info().misses == miss_count > 0


def test_invalid_arguments_do_not_modify_the_model():
    model = create_network()
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(model, torch.randn(2, 5, 12, 12))
    assert model.training
    assert not any(layer.taken for layer in report(model).values())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        accelerate(model.state_dict())


def test_workloads_are_those_that_a_step_runs(kernel_calls):
    model, x = create_network(), torch.randn(2, 3, 12, 12)
    assert list(workloads(model, {"input": x})) == ["layer0", "layer1", "layer3_0", "layer3_3", "layer3_6", "layer4"]
    ops = workloads(model, (x,), training=True)
    assert not any(layer.taken for layer in report(model).values())
    kernel_calls.clear()
    accelerate(model)(x.requires_grad_()).sum().backward()
    assert {call.op for call in kernel_calls} == set(ops.values())
    for op in ops.values():
        arrays = checking.create_sample_inputs(op)
        checking.check_results(tvmconv.build(op)(*arrays), checking.compute_expected_outputs(op, arrays))


def test_new_sizes_fall_back_to_pytorch_until_they_recur(kernel_calls):
    layer = accelerate(create_depthwise_layer())
    layer(torch.randn(2, 4, 8, 8))
    cache_size = len(kernel.resolved_calls)
    for size in range(9, 9 + 2 * gate.MAX_PENDING_SIZES):
        layer(torch.randn(1, 4, 2, size))
    assert (len(kernel_calls), len(kernel.resolved_calls)) == (1, cache_size)
    histories = get_dispatcher(layer).gate.histories.values()
    assert all(len(history.call_counts) <= gate.MAX_PENDING_SIZES for history in histories)
    assert "new image size" in report(layer)[""].reason
    layer(torch.randn(7, 4, 8, 8))  # A new batch size needs no new kernel.
    assert len(kernel_calls) == 2
    for _ in range(gate.COMPILE_THRESHOLD_CALLS + 1):
        layer(torch.randn(1, 4, 3, 3))
    assert len(kernel_calls) == 4


def test_a_layer_compiles_a_bounded_number_of_sizes():
    size_gate = gate.Gate()
    admitted = {
        size
        for size in range(100)
        for _ in range(gate.COMPILE_THRESHOLD_CALLS)
        if size_gate.admit_size("signature", size)
    }
    assert len(admitted) == gate.MAX_COMPILED_SIZES


def test_a_size_is_not_admitted_during_a_checkpoint(kernel_calls):
    layer = accelerate(nn.MaxPool2d(2))
    layer(torch.randn(1, 4, 2, 2))
    x = torch.randn(1, 4, 4, 4, requires_grad=True)
    for _ in range(gate.COMPILE_THRESHOLD_CALLS):
        x.grad = None
        checkpoint(layer, x, use_reentrant=False).sum().backward()
        assert x.grad.sum() == 16
    assert kernel_calls[-1].op.task == "max_pool2d_grad"


def test_1d_transposed_and_average_layers_in_eager_and_compiled_mode(kernel_calls):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.signal = nn.Sequential(
                nn.Conv1d(4, 4, 3, padding=1, groups=4, padding_mode="circular"),
                nn.MaxPool1d(2),
                nn.ConvTranspose1d(4, 4, 2, 2, groups=4),
                nn.ReLU(inplace=True),
            )
            self.upsample, self.pool = nn.ConvTranspose2d(4, 4, 3, 2, 1, groups=2), nn.AvgPool2d(2)

        def forward(self, x):
            return self.pool(self.upsample(self.signal(x).unflatten(2, (5, 6)), output_size=(10, 11)))

    stock, x = Model(), torch.randn(2, 4, 30, requires_grad=True)
    model = accelerate(copy.deepcopy(stock))
    expected = (y := stock(x)), torch.autograd.grad(y.square().sum(), [x, *stock.parameters()])
    step_workloads = set(workloads(model, x, training=True).values())
    for function in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        kernel_calls.clear()
        actual = (y := function(x)), torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        torch.testing.assert_close(actual, expected)
        assert len(kernel_calls) == 13
        assert {call.op for call in kernel_calls} == step_workloads
    assert report(model)["upsample"] == (True, "a grouped transposed convolution")
    assert str(report(model)).endswith("5 of 5 layers taken")


def test_the_report_escapes_control_characters():
    assert str(report(nn.ModuleDict({"a\x1b[2J": nn.MaxPool2d(2)}))).startswith("a\\x1b[2J  PyTorch")
