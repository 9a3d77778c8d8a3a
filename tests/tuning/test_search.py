"""The search, on a synthetic space."""

import math

import numpy as np

from tvmconv.tuning.search import Search, TrainingGroup

FEATURES = [{"knob.a": a, "knob.b": b, "knob.c": c} for a in range(12) for b in range(12) for c in range(4)]
TIMES = [1 + abs(row["knob.a"] - 8) + abs(row["knob.b"] - 5) + row["knob.c"] % 3 for row in FEATURES]


def find_best_time(search, trial_count):
    measured = {}
    while len(measured) < trial_count:
        measured |= {index: TIMES[index] for index in search.propose_indices(measured, 8)}
    assert next(iter(measured)) == 0
    return min(measured.values())


def test_the_model_outperforms_random_search():
    model_time, random_time = (
        np.mean([find_best_time(Search(method, FEATURES, seed), 40) for seed in range(5)])
        for method in ("xgboost", "random")
    )
    assert model_time < random_time


def test_the_model_learns_from_another_layer():
    group = TrainingGroup(FEATURES[::5], [100 * seconds for seconds in TIMES[::5]])
    assert find_best_time(Search("xgboost", FEATURES, 0, [group]), 8) <= 2


def test_the_search_continues_when_every_trial_failed():
    assert len(Search("xgboost", FEATURES, 0).propose_indices({0: math.inf, 1: math.inf}, 8)) == 8
