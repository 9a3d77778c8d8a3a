"""The tuner's decisions, with mocked compilation and measurement."""

import json
import math
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tvmconv import AvgPool2d, Conv2d, MaxPool2d, build, tune
from tvmconv.cli import app
from tvmconv.records import logs
from tvmconv.records.record import Status
from tvmconv.tuning import stage_tuner
from tvmconv.tuning.layer_tuner import divide_trials
from tvmconv.tuning.measurement import Candidate, Measurement
from tvmconv.tuning.runner import Runner
from tvmconv.tuning.search import ROUND_SIZE, Search
from tvmconv.tuning.stage_tuner import is_significantly_faster

CONV = Conv2d((1, 4, 4, 16), (2, 2, 1, 16))
POOL = MaxPool2d((2, 6, 6, 16), 2)


@pytest.fixture
def mock_times(monkeypatch):
    """Config i of a stage takes `get_trial_time(i)` in its trial, and `get_final_time(i)` in the final measurement.

    A time above the runner's timeout is a timeout. The mock returns the list of compiled candidates.
    """

    def install_mock(get_trial_time, get_final_time=None):
        compiled_candidates = []

        def compile_candidates(self, op, candidates):
            compiled_candidates.extend(candidates.values())
            return {index: Candidate((b"%d" % index,)) for index in candidates}

        def load_and_measure(self, worker, op, binaries, repeat_count, timeout):
            is_final = repeat_count == stage_tuner.FINAL_REPEAT_COUNT
            times = [((is_final and get_final_time) or get_trial_time)(int(*binary.files)) for binary in binaries]
            if max(times) > timeout:
                raise TimeoutError
            return [Measurement([seconds] * repeat_count) for seconds in times]

        monkeypatch.setattr(Runner, "compile_candidates", compile_candidates)
        monkeypatch.setattr(Runner, "_load_and_measure", load_and_measure)
        monkeypatch.setattr("tvmconv.tuning.runner.call_in_worker", lambda *_: None)
        return compiled_candidates

    return install_mock


def test_later_builds_use_the_per_user_log(mock_times, tmp_path):
    mock_times(lambda index: 0.5 if index == 3 else 1)
    assert not build(CONV).config.tuned
    [result] = tune(CONV, trials=5, search="grid")
    assert result.log.is_relative_to(tmp_path) and (result.seconds, result.default_seconds) == (0.5, 1)
    assert build(CONV).config == CONV.space()[3] and build(CONV).config.origin == f"per-user log {result.log}"


def test_the_default_is_kept_if_a_fast_trial_is_not_reproduced(mock_times):
    mock_times(lambda index: 0.5 if index == 3 else 1, lambda index: 0.99 if index == 3 else 1)
    assert tune(CONV, trials=5, search="grid")[0].config == CONV.space()[0] == build(CONV).config
    assert is_significantly_faster([0.9] * 9 + [2], [1] * 10)
    assert not is_significantly_faster([0.5] * 6 + [1.1] * 4, [1] * 10)


@pytest.mark.parametrize("op", [CONV, POOL.grad_input(), AvgPool2d((1, 6, 6, 16), 2)], ids=lambda op: op.task)
def test_a_finished_run_measures_nothing_again_and_more_trials_continue_it(mock_times, tmp_path, op):
    mock_times(lambda index: 1 + index % 7)
    log = tmp_path / "a.log"
    [first], first_text = tune(op, log, 10), log.read_text()
    [second] = tune(op, log, 10)
    assert log.read_text() == first_text and (second.resumed, second.configs) == (10, first.configs)
    assert tune(op, log, 12)[0].resumed == 10
    assert sum(not record.is_selected for record in logs.read_records(log)) == 12


def test_stages_share_the_trials_and_each_is_measured_with_the_earlier_selections(mock_times):
    compiled_candidates = mock_times(lambda index: 0.5 if index == 2 else 1)
    op = POOL.grad_input()
    [result] = tune(op, trials=7, search="grid")
    assert [record.stage for record in result.trials] == [None] * 4 + [0] * 3
    assert result.config == result.configs[1] == op.space()[2] and result.configs[0] == dict(result.trials[6].knobs)
    assert [configs[1] for configs in compiled_candidates[4:]] == [result.config] * 3
    assert (result.seconds, result.default_seconds) == (0.25, 1)
    assert build(op).configs == result.configs
    assert divide_trials(10, {1: 100, 0: 2}) == {1: 8, 0: 2} and divide_trials(10**9, {0: 3}) == {0: 3}


@pytest.mark.parametrize("is_release_0_1_0", [False, True])
def test_a_timeout_is_retried_only_with_a_longer_timeout(mock_times, tmp_path, is_release_0_1_0):
    mock_times(lambda index: 1 + 2 * (index % 2))
    log = tmp_path / "a.log"
    [first] = tune(CONV, log, 4, search="grid", timeout=2)
    assert [record.index for record in first.failures] == [1, 3]
    if is_release_0_1_0:
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        for row in rows:
            del row["tvmconv"]["partition"]
            if row["tvmconv"].pop("timeout", None):
                row["tvmconv"]["error"] = "it took over 2 s"
        log.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert [tune(CONV, log, 4, timeout=timeout)[0].resumed for timeout in (1, 2)] == [4, 4]
    [retried] = tune(CONV, log, 4, search="random", timeout=5)
    assert retried.resumed == 2 and not retried.failures
    assert [record.index for record in retried.trials] == [0, 2, 1, 3]


def test_a_layer_whose_default_timed_out_is_tuned_by_a_later_run(mock_times):
    mock_times(lambda index: 1)
    [result] = tune(CONV, trials=1, timeout=0.5)
    assert (result.config, result.seconds, result.failures[0].status) == (None, math.inf, Status.TIMEOUT)
    assert tune(CONV, trials=1)[0].config == CONV.space()[0]


def test_a_final_measurement_that_timed_out_is_repeated(mock_times):
    mock_times(lambda index: 0.5 if index else 1, lambda index: 50 if index else 100)
    with pytest.warns(logs.TuningWarning, match="final measurement failed"):
        assert tune(CONV, trials=2, search="grid", timeout=2)[0].config == CONV.space()[0]
    assert tune(CONV, trials=2, search="grid")[0].config == CONV.space()[1]


def test_a_shorter_run_keeps_the_selection_of_a_reduced_log(mock_times, tmp_path):
    mock_times(lambda index: 0.5 if index == 7 else 1)
    log = tmp_path / "a.log"
    tune(CONV, log, 8, search="grid")
    assert logs.write_best_records([log], log) == 1
    assert tune(CONV, log, 2, search="grid")[0].config == CONV.space()[7]


def test_a_run_stops_early_or_at_its_time_budget(mock_times, tmp_path):
    mock_times(lambda index: 0.5 if index == 3 else 1)
    assert len(tune(CONV, tmp_path / "a.log", search="grid", early_stopping=6)[0].trials) == 10
    assert len(tune(CONV, tmp_path / "b.log", seconds=1e-9)[0].trials) == ROUND_SIZE


def test_the_model_receives_the_records_of_other_layers(mock_times, tmp_path, monkeypatch):
    mock_times(lambda index: 1 + index % 7)
    monkeypatch.setenv("TVMCONV_TUNING_LOG", "none")
    received = []
    monkeypatch.setattr(stage_tuner, "Search", lambda *arguments: received.append(arguments[-1]) or Search(*arguments))
    tune([CONV, POOL], tmp_path / "a.log", 6)
    assert [[len(group.seconds) for group in groups] for groups in received] == [[], [6]]


def test_configs_of_other_epilogues_and_shipped_cpus_are_measured_first(mock_times, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SHIPPED_DIRECTORY", tmp_path)
    mock_times(lambda index: 0.5 if index == 7 else 1)
    [result] = tune(CONV, tmp_path / "a.log", 8, search="grid")
    selection = logs.read_records(result.log)[-1]
    cpu = re.sub(r"-mcpu=\S+", "-mcpu=other", selection.cpu)
    logs.append_record(tmp_path / logs.get_file_name(cpu), replace(selection, cpu=cpu))
    assert not build(CONV).config.tuned
    for op, log in (replace(CONV, activation="relu"), result.log), (CONV, tmp_path / "b.log"):
        assert dict(tune(op, log, 2, search="grid")[0].trials[1].knobs) == result.config


def test_control_characters_in_a_layer_name_are_escaped(mock_times, tmp_path):
    mock_times(lambda index: 1)
    layers = tmp_path / "net.toml"
    layers.write_text('["a\\u001b]0;b\\u009b"]\nop = "max_pool2d"\ninput = [1, 4, 4, 8]\nwindow = 2\n')
    result = CliRunner().invoke(app, ["tune", str(layers), "--trials", "1", "--timeout", "0.5"], color=True)
    assert result.exit_code == 1 and r"a\x1b]0;b\x9b" in result.stderr
    assert not {"\x1b", "\x9b"} & set(result.output)


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_plot_replaces_only_an_earlier_plot(mock_times, tmp_path, suffix):
    mock_times(lambda index: 1)
    plot = tmp_path / f"plot{suffix}"
    with pytest.raises(ValueError, match="different files"):
        tune(CONV, plot, 1, plot=plot)
    plot.write_text("a user's file")
    with pytest.raises(ValueError, match="not a plot"):
        tune(CONV, trials=1, plot=plot)
    assert plot.read_text() == "a user's file"
    plot.unlink()
    tune(CONV, trials=1, plot=plot)
    first_plot = plot.read_bytes()
    tune(CONV, trials=2, search="grid", plot=plot)
    assert plot.read_bytes() != first_plot


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trials": 0}, "trials"),
        ({"seconds": -1}, "seconds"),
        ({"search": "best"}, "xgboost"),
        ({"target": "armv7"}, "cannot be measured here.*tracker"),
        ({"key": "pi"}, "tracker and key"),
        ({"tracker": "127.0.0.1", "key": "pi"}, "HOST:PORT"),
        ({"plot": "a.doc"}, "png"),
        ({"layers": [CONV.with_batch(0)]}, "empty"),
        ({"layers": "net.toml"}, "workloads"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(tmp_path, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(**{"layers": [CONV], **keywords})
    assert not list(tmp_path.iterdir())
