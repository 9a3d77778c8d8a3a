import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tvmconv.schedules.heuristics.cost import COEFFICIENTS_PATH

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fit_cost_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.fit_cost_model")


def test_fitting_recovers_the_ranking_of_a_linear_cost(fit_cost_model):
    counts = np.random.default_rng(0).random((80, 12, 4))
    samples = [fit_cost_model.Sample(tiles, tiles @ [1, 3, 0.2, 0.5]) for tiles in counts]
    initial = np.array([1, 0.5, 1, 0])
    fitted = fit_cost_model.fit_coefficients(samples[:60], initial)
    assert fitted[0] == 1
    assert (
        fit_cost_model.compute_regrets(samples[60:], fitted).mean()
        < fit_cost_model.compute_regrets(samples[60:], initial).mean() / 5
    )


def test_writing_replaces_one_column_and_keeps_the_comments(fit_cost_model):
    before = COEFFICIENTS_PATH.read_text()
    after = fit_cost_model.replace_column(before, 1, dict.fromkeys(tomllib.loads(before), 0.125))
    assert tomllib.loads(after) == {
        event: [values[0], 0.125, values[2]] for event, values in tomllib.loads(before).items()
    }
    assert after.count("#") == before.count("#")


def test_the_command_reports_the_regret_on_held_out_layers(tmp_path):
    header = (ROOT / "benchmarks" / "networks.csv").read_text().splitlines()[0]
    rows = [f"net,{family},4,4,8,8,8,2,2,2,2,1,1,0,0,0,0,0,1" for family in ("depthwise", "maxpool")]
    (layers := tmp_path / "layers.csv").write_text("\n".join([header, *rows]))
    command = [sys.executable, "-m", "benchmarks.fit_cost_model", layers, "--tiles", "2"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "training regret" in output
    assert "held-out regret" in output
