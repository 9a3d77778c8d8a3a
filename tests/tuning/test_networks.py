"""Tuning a network: the decisions with mocked times, and the measurement of its stages with real kernels."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import create_array, create_model
from typer.testing import CliRunner

import tvmconv
from tvmconv import runtime, tune
from tvmconv.cli import app
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.graph import operators
from tvmconv.graph.node import Graph, create_constant, create_input
from tvmconv.graph.operators import apply
from tvmconv.records import logs
from tvmconv.records.keys import Layer
from tvmconv.records.record import Status
from tvmconv.toolchain.targets import resolve_target
from tvmconv.tuning import network_tuner, trial
from tvmconv.tuning.measurement import Candidate, Measurement, NetworkInterface
from tvmconv.tuning.runner import Runner

# Stages 0 and 1 are identical, and stage 2 differs from them only in its epilogue.
BODY = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) d = Relu(c) e = Conv(d, w) f = Tanh(e) y = Conv(f, v)"
WEIGHTS = {"w": create_array(8, 8, 1, 1), "v": create_array(4, 8, 1, 1)}
MODEL = create_model(BODY, {"x": (1, 8, 1, 1)}, WEIGHTS)
STAGE_SECONDS = [3, 3, 1, 4]


@pytest.fixture
def mock_times(monkeypatch):
    """Alone, config 1 is each stage's fastest. In the network, a changed stage's time is multiplied by its factor.

    `penalty` is added to a changed network's total. The mock returns the workload of each measured round.
    """

    def install_mock(factors, penalty=0):
        rounds, variants, compile_network = [], [], network_tuner.compile_network

        def record_variant(*arguments, explicit_configs, **keywords):
            code = compile_network(*arguments, explicit_configs=explicit_configs, **keywords)
            variants.append((code.objects, [stage.workload in explicit_configs for stage in code.stages]))
            return code

        def compile_candidates(self, op, candidates):
            rounds.append(op)
            return {index: Candidate((b"%d" % index,)) for index in candidates}

        def measure_candidate(op, candidate, repeat_count):
            if not isinstance(op, NetworkInterface):
                return Measurement([0.5 if candidate.files == (b"1",) else 1] * repeat_count)
            is_changed = next(flags for objects, flags in variants if objects is candidate.files)
            costs = np.where(is_changed, factors, 1) * STAGE_SECONDS
            total = costs.sum() + penalty * any(is_changed)
            return Measurement([total] * repeat_count, stage_costs=[costs] * repeat_count)

        def measure_binaries(self, worker, op, binaries, repeat_count):
            return [measure_candidate(op, binary, repeat_count) for binary in binaries]

        monkeypatch.setattr(network_tuner, "compile_network", record_variant)
        monkeypatch.setattr(Runner, "compile_candidates", compile_candidates)
        monkeypatch.setattr(Runner, "_measure_binaries", measure_binaries)
        return rounds

    return install_mock


def list_changed_stages(network):
    return [stage.configs[0] != stage.workload.space()[0] for stage in network.stages]


def test_only_configs_that_hold_in_the_network_are_used(mock_times, tmp_path):
    mock_times([0.5, 0.5, 1.5, 1])
    network, log, x = tvmconv.compile(MODEL), tmp_path / "a.log", create_array(1, 8, 1, 1)
    expected = network(x)
    result = tune(network, log, 2, search="grid", plot=tmp_path / "a.svg")
    rows = [(stage.instance_count, stage.seconds_before, stage.seconds, stage.is_changed) for stage in result.stages]
    assert rows == [(2, 6, 3, True), (1, 4, 4, False), (1, 1, 1, False)]
    assert (result.seconds_before, result.seconds) == (11, 8)
    assert list_changed_stages(network) == [True, True, False, False]
    assert {stage.configs[0].origin for stage in network.stages} == {f"log {log}"}
    np.testing.assert_allclose(network(x), expected, rtol=1e-4, atol=1e-5)
    assert tvmconv.export(network, out=tmp_path / "library").tuned_stage_count == 4
    assert not any(stage.tuned for stage in tvmconv.compile(MODEL).stages)

    assert logs.write_best_records([log], log) == 3
    onnx.save(MODEL, model_path := tmp_path / "model.onnx")
    script = """if True:
        import json, sys, tvmconv
        with tvmconv.apply_history_best(sys.argv[2]):
            print(json.dumps([dict(stage.configs[0]) for stage in tvmconv.compile(sys.argv[1]).stages]))
    """
    output = subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", script, model_path, log])
    assert json.loads(output) == [dict(stage.configs[0]) for stage in network.stages]


def test_nothing_changes_if_the_whole_network_is_slower(mock_times):
    mock_times([0.5] * 4, penalty=6)
    result = tune(network := tvmconv.compile(MODEL), trials=2, search="grid")
    assert result.seconds == result.seconds_before == 11 and not any(list_changed_stages(network))


def test_an_exhausted_budget_covers_the_slowest_stage_and_a_rerun_measures_no_trial(mock_times):
    rounds = mock_times([0.5] * 4)
    network = tvmconv.compile(MODEL)
    [stage] = tune(network, seconds=1e-9, search="grid").stages
    assert stage.search.op == network.stages[0].workload and stage.is_changed
    # Stage 2 was measured without the new config, so it does not borrow it.
    assert list_changed_stages(network) == [True, True, False, False]
    rounds.clear()
    [stage] = tune(network, seconds=1e-9, search="grid").stages
    assert not rounds and stage.search.resumed == len(stage.search.trials) and list_changed_stages(network)[0]


def test_an_interrupted_run_changes_nothing_and_resumes(mock_times, monkeypatch):
    mock_times([0.5] * 4)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(network_tuner.NetworkTuner, "_confirm_changes", interrupt)
        tune(tvmconv.compile(MODEL), trials=2, search="grid")
    assert not any(stage.tuned for stage in tvmconv.compile(MODEL).stages)
    result = tune(tvmconv.compile(MODEL), trials=2, search="grid")
    assert [stage.search.resumed for stage in result.stages] == [2] * 3
    assert all(list_changed_stages(tvmconv.compile(MODEL)))


def test_a_stage_borrows_from_a_networks_other_epilogue_but_not_from_a_kernel(mock_times):
    mock_times([0.5] * 4)
    model = create_model("a = Conv(x, w) y = Sigmoid(a)", {"x": (1, 8, 1, 1)}, WEIGHTS)
    [stage] = tvmconv.compile(model).stages
    assert tune(stage.workload.get_layer(), trials=2, search="grid")[0].seconds == 0.5
    assert not tvmconv.compile(model).stages[0].tuned
    tune(tvmconv.compile(MODEL), trials=2, search="grid")
    assert tvmconv.compile(model).stages[0].configs[0].origin.endswith("(borrowed from another epilogue)")


def test_the_command_tunes_a_model_or_its_layers(mock_times, tmp_path):
    mock_times([0.5] * 4)
    onnx.save(create_model(BODY, {"x": ("n", 8, 1, 1)}, WEIGHTS), path := tmp_path / "model.onnx")

    def run_command(*options):
        return CliRunner().invoke(app, ["tune", str(path), "--trials", "2", "--search", "grid", *options])

    assert (result := run_command()).exit_code == 2 and "--shape" in result.stderr
    assert run_command("--batch", "1").stdout.endswith("11000.000 ms before, 5500.000 ms after (2.00x).\n")
    assert run_command("--shape", "1x8x1x1", "--batch", "2").exit_code == 2
    assert run_command("--layers", "--output", "b").exit_code == 2
    assert run_command("--layers", "--batch", "1", "--log", str(log := tmp_path / "a.log")).exit_code == 0
    assert {record.layer.task for record in logs.read_records(log)} == {"conv2d"}


def test_stages_are_measured_with_packed_filters_and_pitches(concatenation_model):
    result = tune(network := tvmconv.compile(concatenation_model), trials=2)
    assert any(stage.search.op.pitches and stage.search.op.constant_indices for stage in result.stages)
    assert not any(stage.search.failures for stage in result.stages) and all(stage.tuned for stage in network.stages)
    assert 0 < result.seconds <= result.seconds_before


@pytest.mark.parametrize(
    "define_output",
    [
        lambda x, y: apply("floor", apply("divide", 1, y)),
        lambda x, y: apply("power", apply("sqrt", y), apply("log", x)),
        lambda x, y: apply("where", apply("less", y, x), apply("exp", y), float("-inf")),
        lambda x, y: operators.take(y, np.arange(32) // 2, -1),
    ],
)
def test_sample_inputs_verify_any_stage_and_its_description_round_trips(define_output):
    x = create_input((1, 3, 3, 16), "float32")
    y = operators.conv2d(x, create_constant(create_array(3, 3, 16, 16)), None, padding="SAME")
    op = NetworkPlan.create(Graph({"x": x}, {"y": define_output(x, y)})).stages[-1].workload
    assert Layer.from_workload(op).create_workload(1) == op
    candidate = trial.compile_candidate(op, str(resolve_target("host")), {})
    [measurement] = trial.create_benchmark(op, [candidate], [runtime.link_kernel(candidate.files)], tvm.cpu()).run(1)
    assert measurement.status == Status.OK, measurement.error
