import numpy as np
import pytest

from tvmconv.graph.node import create_constant, create_input
from tvmconv.graph.resize import resize_axis


def resize_values(values, coordinates, mode, **options):
    return resize_axis(create_constant(values, "float32"), 0, np.array(coordinates), mode, **options).value


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("floor", [0, 0, 0, 1, 2]),
        ("ceil", [0, 1, 1, 2, 2]),
        ("round_prefer_floor", [0, 0, 0, 2, 2]),
        ("round_prefer_ceil", [0, 0, 1, 2, 2]),
    ],
)
def test_nearest_rounds_and_clamps(rounding, expected):
    assert resize_values([0, 1, 2], [-0.75, 0.25, 0.5, 1.75, 3.5], "nearest", rounding=rounding).tolist() == expected


def test_linear_matches_numpy():
    values, coordinates = [3, -1, 4, 1], np.linspace(-1, 4, 17)
    expected = np.interp(coordinates, range(4), values)
    np.testing.assert_allclose(resize_values(values, coordinates, "linear"), expected, atol=1e-6)


def test_cubic_with_coefficient_one_half_reproduces_a_parabola():
    coordinates = np.linspace(1, 4, 11)
    actual = resize_values(np.arange(6) ** 2, coordinates, "cubic", cubic_coefficient=-0.5)
    np.testing.assert_allclose(actual, coordinates**2, rtol=1e-6)


@pytest.mark.parametrize(("exclude_outside", "first_weights"), [(False, [4, 3, 1, 0]), (True, [3, 3, 1, 0])])
def test_antialiasing_widens_the_filter(exclude_outside, first_weights):
    actual = resize_values(np.eye(4), [0.5], "linear", filter_scale=0.5, exclude_outside=exclude_outside)
    np.testing.assert_allclose(actual[0], np.divide(first_weights, sum(first_weights)), rtol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_unchanged_axis_adds_no_node(mode):
    x = create_input((2, 5), "float32")
    assert resize_axis(x, 1, np.arange(5), mode) is x


@pytest.mark.parametrize(
    ("dtype", "mode", "rounding", "message"),
    [
        ("float32", "area", "floor", "'area'"),
        ("float32", "nearest", "up", "'up'"),
        ("uint8", "linear", "floor", "uint8"),
    ],
)
def test_invalid_arguments_are_named(dtype, mode, rounding, message):
    with pytest.raises(ValueError, match=message):
        resize_axis(create_input((4,), dtype), 0, np.arange(2), mode, rounding=rounding)
