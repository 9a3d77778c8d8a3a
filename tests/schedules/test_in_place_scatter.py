"""Max-pool's gradient from validated indices, added in the output array."""

import numpy as np
import pytest
from guard_pages import EDGES, create_guarded_array
from harness import both_layouts, create_pool
from schedule_checks import assert_config_correct, create_program

import tvmconv
from tvmconv.verification.checking import create_sample_inputs

IN_PLACE = {"in_place": True}


@both_layouts
@pytest.mark.parametrize(
    ("channels", "window", "options"),
    [
        (1, 2, {}),
        (19, 3, {"stride": 2, "padding": 1, "ceil_mode": True}),
        (24, (2, 5), {"stride": (3, 1), "dilation": (2, 1), "dtype": "float64"}),
        (130, 5, {"stride": 1, "padding": 2}),
    ],
)
def test_the_gradient_is_correct(layout, channels, window, options):
    op = create_pool(layout, channels, window, size=(9, 11), return_indices=True, **options).grad_input()
    assert_config_correct(create_program(op), IN_PLACE, op, f"in_place {op}")


@both_layouts
def test_the_raw_function_stays_inside_its_arrays_for_any_index(layout):
    op = create_pool(layout, 8, return_indices=True).grad_input()
    dy, indices = create_sample_inputs(op)
    indices = np.random.default_rng(0).choice([-(2**63), -1, 63, 64, 2**31, 2**40 + 5000], indices.shape)
    for edge in EDGES:
        dx = create_guarded_array(np.full(op.outputs[0].shape, np.nan, "float32"), edge)
        tvmconv.build(op, config=IN_PLACE).function()(dy, indices, dx)
        assert np.isfinite(dx).all()


@pytest.mark.parametrize("knobs", [{"chunk": 5, "channels": 1}, {"chunk": 6, "channels": 4}, {"band": 2}])
def test_tasks_that_would_share_outputs_are_rejected(knobs):
    with pytest.raises(ValueError, match="in_place needs tasks of whole planes"):
        tvmconv.build(create_pool("NHWC", 12, return_indices=True).grad_input(), config=IN_PLACE | knobs)


def test_an_expression_whose_indices_nothing_validates_cannot_use_it():
    inputs, [dx] = create_pool("NHWC", 8, return_indices=True).grad_input().tensors()
    with pytest.raises(ValueError, match="in_place=True"):
        tvmconv.build(dx, inputs, config=IN_PLACE)
