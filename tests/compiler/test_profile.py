import numpy as np
import pytest
from network_models import SHAPE, create_conv_model, write_tuning_log
from onnx_models import create_array, create_model

import tvmconv
from tvmconv.compiler import profile as profile_module
from tvmconv.compiler.profile import count_required_flops, count_transferred_bytes
from tvmconv.compiler.roofline import Roofline
from tvmconv.schedules import Machine, probes
from tvmconv.schedules.code_generation import build_module
from tvmconv.toolchain.targets import resolve_target

X = create_array(*SHAPE)
HOST = resolve_target("host")
MACHINE = Machine.from_target(HOST)


@pytest.fixture(autouse=True)
def shorten_measurement(monkeypatch):
    monkeypatch.setattr(profile_module, "MEASUREMENT_SECONDS", 0)


def test_profile_has_each_stage_and_its_tuning_log(tmp_path):
    log = write_tuning_log(tmp_path / "tuning.log", tvmconv.compile(create_conv_model()))
    with tvmconv.apply_history_best(log):
        profile = tvmconv.compile(create_conv_model(("n", *SHAPE[1:]))).profile(x=X)
    [stage] = [stage for stage in profile.stages if stage.operators[0] == "conv 3x3"]
    assert (stage.sources, stage.origin) == (("conv", "relu"), f"log {log}")
    assert sum(stage.share for stage in profile.stages) == pytest.approx(1)
    assert sum(stage.seconds for stage in profile.stages) == pytest.approx(profile.seconds)
    assert all(0 < stage.roofline_share <= 1 for stage in profile.stages)
    assert f"log 1: log {log}" in str(profile)


def test_the_table_fits_80_columns_and_escapes_names():
    model = create_conv_model()
    model.graph.node[0].name, model.graph.node[1].name = "\x1b[2J[/red]", "long/name" * 100
    lines = str(tvmconv.compile(model).profile(X)).splitlines()
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert any(r"\x1b[2J[/red]" in line for line in lines)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Relu(x)", (0, 3)),
        ("y = Relu(x)", ()),
        ("y = Identity(w)", (1,)),
        ("y = ConvTranspose <strides = [2, 2]> (x, w)", (1, 4, 3, 3)),
        ("m = MaxPool <kernel_shape = [2, 2]> (x)  y = AveragePool <kernel_shape = [2, 2]> (m)", SHAPE),
        ("a, b = Split <axis = 2, num_outputs = 2> (x)  y = MatMul(a, b)", (1, 4, 6, 3)),
    ],
)
def test_any_stage_has_a_profile(body, shape):
    network = tvmconv.compile(create_model(body, {"x": shape}, {"w": create_array(4, 4, 2, 2)}))
    profile = network.profile(create_array(*shape))
    assert len(profile.stages) == len(network.stages)
    assert "total" in str(profile)


@pytest.mark.parametrize(
    ("attributes", "size", "tap_count", "read_pixel_count", "output_pixel_count"),
    [("pads = [1, 1, 1, 1]", 3, 16**2, 36, 36), ("strides = [2, 2]", 1, 9, 9, 9)],
)
def test_only_required_work_counts(attributes, size, tap_count, read_pixel_count, output_pixel_count):
    w = create_array(8, 4, size, size)
    network = tvmconv.compile(create_model(f"y = Conv <{attributes}> (x, w)", {"x": SHAPE}, {"w": w}))
    [workload] = [stage.workload for stage in network.stages if stage.workload.flops]
    assert count_required_flops(workload) == 2 * tap_count * 4 * 8
    assert count_transferred_bytes(workload) == (read_pixel_count * 4 * 4 + w.nbytes, output_pixel_count * 8 * 4)


def test_the_roofline_is_measured_once():
    roofline = Roofline()
    assert roofline.estimate_compute_seconds(10**6, "float64") == pytest.approx(2e6 / roofline.peak_flops)
    assert roofline.estimate_transfer_seconds(200, 0) == pytest.approx(2 * roofline.estimate_transfer_seconds(100, 0))


def test_the_multiply_add_probe_performs_every_repeat():
    data = np.ones((3, 1024), "float32")
    build_module(probes.lower_multiply_add_probe(MACHINE), HOST)["main"](data, 5)
    size = probes.get_chain_count(MACHINE) * MACHINE.get_lane_count("float32")
    assert (data[:, :size] == 2**5).all() and (data[:, size:] == 1).all()


@pytest.mark.parametrize("stream_count", [1, 3])
def test_the_transfer_probe_reads_and_writes_every_block(stream_count):
    probe = build_module(probes.lower_transfer_probe(MACHINE, stream_count), HOST)["main"]
    for read_count, write_count in (5, 2), (2, 5):
        data = np.zeros((2, 8, probes.BLOCK_VECTORS * MACHINE.get_lane_count("float32")), "float32")
        data[:, :read_count] = 1
        probe(data.reshape(2, -1), 4, read_count, write_count)
        assert (data[:, 0] == 1 + 4 * max(read_count - write_count, 0)).all()
        assert (data[:, 1:7] == 1).all() and not data[:, 7].any()
