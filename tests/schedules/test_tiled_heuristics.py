"""The default configs, search spaces and limits of the window and filter gradient schedulers."""

import dataclasses
import math
import tracemalloc

import pytest
from harness import assert_correct, both_layouts, create_conv, create_pool
from schedule_checks import TARGETS, create_program, get_scheduler

import tvmconv
from tvmconv.schedules.heuristics import tiled


def test_only_a_batch_that_prefetches_tunes_that_knob():
    op = create_conv("NCHW", 32, size=(56, 56), padding=1, batch=1)
    assert {config["prefetch"] for config in op.space()} == {True}
    assert {config["prefetch"] for config in op.with_batch(64).space()} == {False, True}


@both_layouts
@pytest.mark.parametrize(
    ("groups", "width", "size", "stride"), [(96, 1, 112, 2), (144, 1, 56, 1), (32, 4, 56, 1), (32, 32, 14, 1)]
)
def test_a_large_image_has_tasks_for_many_threads(layout, groups, width, size, stride):
    op = create_conv(layout, groups, width, width, size=(size, size), stride=stride, padding=1, batch=1)
    assert get_scheduler(op).create_plan({}).grid.region_count >= 32


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rows": 0}, "rows=0"),
        ({"share": 1}, "share=1"),
        ({"tile": 2}, "unknown knob 'tile'"),
        ({"rows": 64, "columns": 64}, "unrolls to over 6000 terms"),
        ({"columns": 10**6}, "unrolls 3 taps for 1000000 outputs"),
    ],
)
def test_an_invalid_config_is_rejected(config, message):
    with pytest.raises(ValueError, match=message):
        tvmconv.build(create_conv("NHWC", 8, size=(64, 10**6)), config={"unroll": "both"} | config)


def test_a_stage_without_a_tile_within_the_limits_gets_another_template(monkeypatch):
    monkeypatch.setattr(tiled, "DEFAULT_CODE_SIZE", -1)
    op = create_conv("NHWC", 5, size=(4, 11), window=(2, 3))
    for workload in op, op.grad_filter():
        assert get_scheduler(workload).template == "reduction"
        assert_correct(workload)


@both_layouts
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        ((1, 1, 514), {"size": (1, 160_000), "window": (1, 1024), "stride": (1, 256)}),
        ((1, 1, 1), {"size": (1, 10**8), "window": (1, 9)}),
        ((1, 2, 2), {"size": (10**8, 3), "stride": (10**5, 1)}),
        ((10**7, 1, 1), {"size": (3, 3)}),
        ((8, 1, 1), {"size": (1, 10**6), "window": (1, 3), "dilation": (1, 10**5)}),
    ],
)
def test_lowering_needs_little_memory_for_huge_extents(layout, channels, options):
    op = create_conv(layout, *channels, batch=1, **options)
    tracemalloc.start()
    try:
        for workload in op, op.grad_input(), op.grad_filter():
            create_program(workload).lower({})
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", TARGETS[:3])
@both_layouts
def test_the_cost_model_counts_the_accumulators_that_the_tile_emits(target, layout):
    conv = create_conv(layout, 32, size=(32, 64), stride=2)
    for op in conv, conv.grad_input(), create_pool(layout, 32, 2, size=(32, 64)):
        scheduler = get_scheduler(op, target)
        for config in scheduler.list_tile_configs(10):
            tile = scheduler.create_plan(config).tile
            strides = (4096, 1, 1 << 20) if tile.is_planar else (1 << 20, 4096, 1)
            layout_of_tile = tile.create_layout(*tile.size, strides)
            assert len(layout_of_tile.accumulators) == math.prod(tile.count_vectors(*tile.size)), config


def test_a_plan_is_frozen_and_emits_the_same_code_each_time():
    conv = create_conv("NCHW", 4, 3, 5)
    for op in conv, conv.grad_filter():
        program = create_program(op)
        with pytest.raises(dataclasses.FrozenInstanceError):
            program.primary_scheduler.create_plan({}).knobs = None
        assert program.lower({}).script() == program.lower({}).script()
