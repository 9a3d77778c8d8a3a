"""Random layers with random knobs of the window and filter gradient templates, for every kind of machine."""

import contextlib
import os
import random

import pytest
from harness import create_conv, create_pool, to_layout
from schedule_checks import TARGETS, assert_config_correct, create_program, get_scheduler

import tvmconv

NAMED_VALUES = {
    "order": ["pixels", "images", "channels"],
    "unroll": ["none", "columns", "rows", "both"],
    "share": ["none", "down", "all"],
}
SEEDS = range(*map(int, os.environ.get("TVMCONV_TEST_SEEDS", "0:120").split(":")))


def draw_geometry(rng):
    """Return a layout, a window, a channel count and the other arguments of a layer."""
    layout = rng.choice(["NHWC", "NCHW"])
    window, stride, dilation = (
        [rng.choice(values) for _ in "hw"] for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    extents = [(taps - 1) * step + 1 for taps, step in zip(window, dilation, strict=True)]
    size = extents[0] + rng.randrange(9), extents[1] + rng.choice([0, 1, 4, 6, 13, 14, 15, 30, 37])
    padding = [[rng.randrange(extent) for _ in range(2)] for extent in extents]
    options = {"size": size, "stride": stride, "dilation": dilation, "padding": padding, "batch": rng.randint(1, 3)}
    options["dtype"] = rng.choice(["float32"] * 5 + ["float64", "float16", "bfloat16"])
    return layout, window, rng.choice([1, 2, 3, 7, 8, 9, 16, 17, 32, 33, 64]), options


def draw_workload(rng):
    layout, window, channels, options = draw_geometry(rng)
    if rng.random() < 0.35:
        saved = rng.choice([{}, {}, {"return_indices": True}, {"return_workspace": True}])
        if rng.random() < 0.4:
            return create_pool(layout, channels, window, **options, **saved).grad_input()
        options["dtype"] = rng.choice([options["dtype"]] * 8 + ["int8", "uint8", "int32", "int64"])
        return create_pool(layout, channels, window, **options, **saved)
    widths = [1, 2, 3, 4, 6, 8, 16, 17, 24]
    groups = rng.choice([(channels, 1, rng.choice([1, 1, 2, 3])), (rng.randint(1, 5), *rng.choices(widths, k=2))])
    activation = rng.choice([None, None, "relu", "silu"])
    op = create_conv(layout, *groups, window=window, bias=rng.random() < 0.5, activation=activation, **options)
    return rng.choice([op, op.grad_input(), op.grad_filter()])


def draw_average_pool(rng):
    layout, window, channels, options = draw_geometry(rng)
    op = tvmconv.AvgPool2d(
        to_layout(layout, options["batch"], *options["size"], channels),
        window,
        stride=rng.choice([options["stride"], window]),
        padding=rng.choice(["VALID", "SAME"]),
        count_include_pad=rng.random() < 0.5,
        layout=layout,
        dtype=options["dtype"],
    )
    return rng.choice([op, op.grad_input()])


def draw_config(scheduler, rng):
    """Return a config of the search space, with some knobs set to values that the heuristics never choose."""
    config = rng.choice(scheduler.get_search_space())
    for name, value in list(config.items()):
        if rng.random() < 0.3:
            choices = NAMED_VALUES.get(name) or ([not value] if type(value) is bool else [0, 1, 2, 3, 5, 8])
            with contextlib.suppress(ValueError):
                config = scheduler.resolve_config(config | {name: rng.choice(choices)})
    return config


@pytest.mark.parametrize(
    ("draw", "seed"), [*((draw_workload, seed) for seed in SEEDS), *((draw_average_pool, seed) for seed in SEEDS[::4])]
)
def test_every_accepted_config_is_correct(draw, seed):
    rng = random.Random(seed)
    op, target = draw(rng), rng.choice(TARGETS)
    program = create_program(op, target)
    scheduler = program.primary_scheduler
    config = scheduler.get_default_config() if seed % 3 == 0 else draw_config(scheduler, rng)
    print(op, target, config)
    assert_config_correct(program, config, op, f"{draw.__name__}{seed}")


@pytest.mark.parametrize("target", TARGETS)
def test_convolutions_and_max_pools_get_a_tiled_template(target):
    rng = random.Random(target)
    for op in (draw_workload(rng) for _ in range(40)):
        scheduler = get_scheduler(op, target)
        assert scheduler.template in ("window", "filter_gradient"), op
        assert scheduler.resolve_config(scheduler.get_default_config()) == scheduler.get_default_config()
