"""The JAX front end against `jax.lax`, under JAX's transformations."""

import inspect
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_tvm_ffi
import numpy as np
import pytest
from flax import nnx
from jax import lax

import tvmconv
import tvmconv.jax as tj
from tvmconv import reference
from tvmconv.jax import custom_calls
from tvmconv.workloads import definitions

NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
# Most tests share one convolution and one pool, and so their kernels.
X, W, BIAS = (2, 6, 5, 8), (3, 3, 2, 8), (8,)
conv = partial(tj.conv2d, stride=2, padding="SAME")
pool = partial(tj.max_pool2d, window=3, stride=2, padding=1)
GROUPED = {"window_strides": (2, 2), "padding": "SAME", "dimension_numbers": NHWC, "feature_group_count": 4}
lax_conv = partial(lax.conv_general_dilated, **GROUPED)
drop_in = partial(tj.conv_general_dilated, **GROUPED)


def lax_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))


def create_arrays(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.uniform(-1, 1, shape).astype(dtype)) for shape in shapes]


def assert_close(actual, expected, relative_tolerance=1e-5):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert len({(leaf.shape, leaf.dtype) for leaf in leaves}) == 1
        actual_leaf, expected_leaf = (np.asarray(leaf, "float64") for leaf in leaves)
        tolerance = relative_tolerance * np.abs(expected_leaf).max(initial=0)
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=tolerance)


def assert_equivalent(transform, function, lax_function, *arrays, relative_tolerance=1e-5):
    assert_close(jax.jit(transform(function))(*arrays), jax.jit(transform(lax_function))(*arrays), relative_tolerance)


def add_gradients(function):
    def run(*arrays):
        y, vjp_function = jax.vjp(function, *arrays)
        return y, vjp_function(jnp.cos(jnp.arange(y.size, dtype="float32")).reshape(y.shape).astype(y.dtype))

    return run


def create_loss(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def get_kernel_tasks(function, *arrays):
    """Return the tasks of the custom calls that `function` lowers to."""
    return sorted(re.findall(r"custom_call @tvmconv_(\w+)_", jax.jit(function).lower(*arrays).as_text()))


def test_grouped():
    assert_equivalent(add_gradients, conv, lax_conv, *create_arrays(X, W))


def test_depthwise_with_a_multiplier():
    def lax_function(x, w):
        return lax.conv_general_dilated(x, w.reshape(3, 2, 1, 16), (1, 1), ((2, 1), (0, 1)), None, (2, 1), NHWC, 8)

    function = partial(tj.depthwise_conv2d, padding=[[2, 1], [0, 1]], dilation=(2, 1))
    assert_equivalent(add_gradients, function, lax_function, *create_arrays(X, (3, 2, 8, 2)))


def test_nchw_with_a_bias():
    def lax_function(x, w, bias):
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", feature_group_count=6) + bias[:, None, None]

    function = partial(tj.depthwise_conv2d, layout="nchw")
    assert_equivalent(add_gradients, function, lax_function, *create_arrays(X, (6, 1, 3, 3), (6,)))


@pytest.mark.parametrize("activation", definitions.ACTIVATIONS)
def test_activations_are_fused_and_differentiable(activation):
    x, w, bias = create_arrays(X, W, BIAS)
    function = partial(conv, activation=activation)
    activate = getattr(jax.nn, activation.replace("hard", "hard_"))
    activate = partial(activate, approximate=False) if activation == "gelu" else activate
    arrays = 5 * x, w, bias
    assert_close(function(*arrays), activate(lax_conv(5 * x, w) + bias))
    assert len(jax.make_jaxpr(function)(*arrays).eqns) == 1
    assert_equivalent(add_gradients, function, lambda x, w, bias: activate(lax_conv(x, w) + bias), *arrays)


@pytest.mark.parametrize(
    ("dtype", "relative_tolerance"), [("bfloat16", 2**-8), ("float16", 2**-11), ("float64", 1e-14)]
)
def test_dtypes(dtype, relative_tolerance):
    def convolve_in_float64(x, w):
        return lax_conv(x.astype("float64"), w.astype("float64")).astype(dtype)

    with jax.enable_x64(True):
        # Each side rounds once, so they differ by at most one ULP.
        assert_equivalent(
            add_gradients,
            conv,
            convolve_in_float64,
            *create_arrays(X, W, dtype=dtype),
            relative_tolerance=2 * relative_tolerance,
        )


def test_pool_with_ties():
    [x] = create_arrays(X)
    assert_equivalent(add_gradients, pool, lax_pool, jnp.round(2 * x))


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        ("float32", {"window": (3, 2), "stride": 2, "padding": (1, 0), "dilation": (1, 2), "ceil_mode": True}),
        ("bfloat16", {"window": 2, "layout": "NCHW"}),
        ("int8", {"window": (1, 1, 1, 2)}),
    ],
)
def test_pool_indices(dtype, keywords):
    x = (create_arrays(X)[0] * 4).round().astype(dtype)
    y, indices = jax.jit(partial(tj.max_pool2d, return_indices=True, **keywords))(x)
    expected, expected_indices = reference.max_pool2d(np.asarray(x), return_indices=True, **keywords)
    assert (y.dtype, indices.dtype) == (x.dtype, jnp.int32)
    np.testing.assert_array_equal(np.asarray(y, "float64"), expected)
    np.testing.assert_array_equal(indices, expected_indices)


def test_pool_with_indices_is_differentiable():
    assert_equivalent(add_gradients, lambda x: pool(x, return_indices=True)[0], lax_pool, *create_arrays(X))


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pool(count_include_pad):
    function = partial(tj.avg_pool2d, window=3, stride=2, padding=1, count_include_pad=count_include_pad)

    def lax_function(x):
        return nn.avg_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)), count_include_pad)

    assert_equivalent(lambda f: jax.vmap(add_gradients(f)), function, lax_function, *create_arrays((3, *X)))
    assert_equivalent(lambda f: jax.hessian(create_loss(f)), function, lax_function, *create_arrays((1, *X[1:])))


def run_block(x, w, bias):
    return pool(conv(pool(x) * 2, w, bias, activation="silu"))


def run_lax_block(x, w, bias):
    return lax_pool(jax.nn.silu(lax_conv(lax_pool(x) * 2, w) + bias))


def differentiate_twice(function):
    def compute_penalty(*arrays):
        return sum((gradient**2).sum() for gradient in jax.grad(create_loss(function), (0, 1, 2))(*arrays))

    return jax.grad(compute_penalty, (0, 1, 2))


@pytest.mark.parametrize(
    "transform",
    [
        differentiate_twice,
        lambda f: lambda *arrays: jax.jvp(f, arrays, tuple(map(jnp.cos, arrays))),
        lambda f: jax.grad(create_loss(jax.checkpoint(f)), (0, 1, 2)),
    ],
    ids=["second order", "forward mode", "checkpoint"],
)
def test_differentiation(transform):
    assert_equivalent(transform, run_block, run_lax_block, *create_arrays((2, 12, 10, 8), W, BIAS))


def test_hessian():
    assert_equivalent(lambda f: jax.hessian(create_loss(f), (0, 1)), conv, lax_conv, *create_arrays(X, W))


def test_only_the_requested_gradients_are_computed():
    x, w, bias = create_arrays(X, W, BIAS)
    assert get_kernel_tasks(jax.grad(create_loss(conv), 0), x, w) == ["conv2d", "conv2d_grad_input"]
    assert get_kernel_tasks(jax.grad(create_loss(conv), 1), x, w) == ["conv2d", "conv2d_grad_filter"]
    assert get_kernel_tasks(jax.grad(create_loss(conv), 2), x, w, bias) == ["conv2d"]
    assert get_kernel_tasks(jax.grad(create_loss(pool)), x) == ["max_pool2d", "max_pool2d_grad"]


@pytest.mark.parametrize("axes", [(0, None, None), (3, None, None), (None, 4, None), (None, None, 1), (1, 0, 0)])
def test_vmap(axes):
    shapes = [s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip((X, W, BIAS), axes, strict=True)]

    def compose_both_orders(f):
        return lambda *arrays: (jax.vmap(add_gradients(f), axes)(*arrays), add_gradients(jax.vmap(f, axes))(*arrays))

    assert_equivalent(compose_both_orders, conv, lambda x, w, bias: lax_conv(x, w) + bias, *create_arrays(*shapes))


def test_vmap_over_inputs_is_one_call_on_a_larger_batch():
    text = jax.jit(jax.vmap(jax.vmap(conv, (0, None)), (0, None))).lower(*create_arrays((5, 3, *X), W)).as_text()
    [call] = re.findall(r"custom_call @tvmconv.*", text)
    assert "tensor<30x6x5x8xf32>" in call
    assert "while" not in text


def test_vmap_of_a_pool():
    assert_equivalent(lambda f: jax.vmap(add_gradients(f), 2), pool, lax_pool, *create_arrays((2, 6, 3, 5, 8)))
    assert_equivalent(jax.jacrev, pool, lax_pool, *create_arrays(X))


def test_scan():
    def scan_filters(f):
        def step(x, w):
            return jnp.tanh(x + f(x, w).mean((1, 2), keepdims=True)), None

        return add_gradients(lambda x, filters: lax.scan(step, x, filters)[0])

    assert_equivalent(scan_filters, conv, lax_conv, *create_arrays(X, (3, *W)))


def test_an_empty_batch():
    x, w = create_arrays((0, *X[1:]), W)
    assert_equivalent(add_gradients, conv, lax_conv, x, w)
    assert_equivalent(add_gradients, pool, lax_pool, x)


def test_without_jit():
    x, w = create_arrays(X, W)
    with jax.disable_jit():
        assert_close(add_gradients(conv)(np.asarray(x), w), add_gradients(lax_conv)(x, w))
        assert_close(drop_in(x, w), lax_conv(x, w))


@pytest.mark.parametrize(("function", "shapes"), [(conv, (X, W)), (drop_in, (X, W)), (pool, (X,))])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_compiled_program_has_only_custom_calls(function, shapes, dtype):
    def step(dy, *arrays):
        y, vjp_function = jax.vjp(function, *arrays)
        return y, vjp_function(dy)

    arrays = create_arrays(*shapes, dtype=dtype)
    text = jax.jit(step).lower(function(*arrays), *arrays).compile().as_text()
    operations = set(re.findall(r"^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", text, re.MULTILINE))
    assert operations - {"parameter", "tuple", "get-tuple-element"} == {"custom-call"}
    assert len(re.findall('custom_call_target="tvmconv_', text)) == text.count("custom_call_target") == len(shapes) + 1


def test_subnormals_are_kept_on_every_thread():
    x, w = np.full((8, 56, 56, 32), 2.0**-140, "float32"), np.ones((3, 3, 32, 1), "float32")
    for function in tj.depthwise_conv2d, tvmconv.depthwise_conv2d:
        np.testing.assert_array_equal(function(x, w), 9 * 2.0**-140)


def test_a_compiled_function_outlives_the_kernel_cache():
    x, w = create_arrays(X, W)
    compiled = jax.jit(conv).lower(x, w).compile()
    tvmconv.compiler.kernel.clear_caches()
    assert_close(compiled(x, w), lax_conv(x, w))


def test_each_config_has_its_own_target(monkeypatch):
    op = tvmconv.Conv2d(X, W, stride=2, padding="SAME")
    default_target = custom_calls._register_target(op)
    assert custom_calls._register_target(op.with_batch(7)) is default_target
    other = next(config for config in op.space() if config != dict(tvmconv.build(op).config))
    monkeypatch.setattr(custom_calls, "build", partial(tvmconv.build, config=other))
    assert custom_calls._register_target(op).name != default_target.name


def test_configs_are_selected_for_the_real_batch(monkeypatch):
    batches = []
    monkeypatch.setattr(custom_calls, "build", lambda op: batches.append(op.batch) or tvmconv.build(op))
    jax.jit(jax.grad(create_loss(jax.vmap(conv, (0, None))), (0, 1))).lower(*create_arrays((11, *X), W))
    assert batches == [22] * 3


def test_kernels_share_one_handler_and_may_collide_in_its_table(monkeypatch):
    assert custom_calls.is_available()
    handler_count, [x] = jax_tvm_ffi.registered_count(), create_arrays((1, 2, 2, 1))
    monkeypatch.setattr(
        custom_calls, "build", lambda op: SimpleNamespace(cache_key="0", function=tvmconv.build(op).function)
    )
    assert_close(tj.max_pool2d(x, 2), x.max((1, 2), keepdims=True))
    assert_close(tj.avg_pool2d(x, 2), x.mean((1, 2), keepdims=True))
    assert jax_tvm_ffi.registered_count() == handler_count


def test_without_a_handler_the_drop_in_falls_back(monkeypatch):
    monkeypatch.setattr(custom_calls, "_register_handler", lambda: None)
    x, w = create_arrays((13, *X[1:]), W)
    assert_close(drop_in(x, w), lax_conv(x, w))
    with pytest.raises(RuntimeError, match="maximum of 1024"):
        conv(x, w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_long_sums_in_gradients_accumulate_in_float32(dtype):
    # A running sum of ones saturates at 256 in bfloat16, and at 2048 in float16.
    x, w, bias = (jnp.ones(shape, dtype) for shape in ((1, 64, 64, 2), (1, 1, 2, 1), (2,)))
    assert jax.grad(lambda bias: tj.depthwise_conv2d(x, w, bias).sum())(bias).tolist() == [4096] * 2
    map_filters = jax.vmap(tj.depthwise_conv2d, (None, 0))
    dx = jax.grad(lambda x: map_filters(x, jnp.ones((4096, *w.shape), dtype)).sum())(x[:, :1, :1])
    assert dx.ravel().tolist() == [4096] * 2


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("conv2d", (X, (3, 3, 3, 8)), {}),
        ("conv2d", (X[1:], W), {}),
        ("conv2d", (X, W, (7,)), {}),
        ("conv2d", (X, W), {"groups": 2}),
        ("conv2d", (X, W), {"stride": 1.5}),
        ("depthwise_conv2d", (X, W), {}),
        ("depthwise_conv2d", (X, (3, 3, 8, 1)), {"activation": "mish"}),
        ("max_pool2d", (X,), {"window": 9}),
        ("max_pool2d", (X,), {"window": 2, "return_indices": "yes"}),
    ],
)
def test_bad_arguments_fail_while_tracing_as_they_do_in_numpy(name, shapes, keywords):
    arrays = [np.ones(shape, "float32") for shape in shapes]
    with pytest.raises((TypeError, ValueError)) as expected_error:
        getattr(tvmconv, name)(*arrays, **keywords)
    with pytest.raises(expected_error.type, match=re.escape(str(expected_error.value))):
        jax.eval_shape(partial(getattr(tj, name), **keywords), *arrays)


def test_bad_arrays():
    x, w = create_arrays(X, W)
    with pytest.raises(TypeError, match="w has dtype float16, but must be float32"):
        conv(x, w.astype("float16"))
    with pytest.raises(TypeError, match="w must be an array"):
        conv(x, "w")


def get_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name != "out"]


def test_signatures():
    assert get_parameters(tj.conv_general_dilated) == get_parameters(lax.conv_general_dilated)
    for name in ("conv2d", "depthwise_conv2d", "max_pool2d", "avg_pool2d"):
        assert get_parameters(getattr(tj, name)) == get_parameters(getattr(tvmconv, name))


SEQUENCE = {"window_strides": [2], "dimension_numbers": ("NWC", "WIO", "NWC")}


@pytest.mark.parametrize(
    ("is_supported", "shapes", "changes"),
    [
        (True, (X, W), {"window_strides": np.array([2, 2]), "padding": [[0, 1], [1, 1]], "precision": "highest"}),
        (True, ((2, 8, 6, 5), (8, 2, 3, 3)), {"dimension_numbers": None, "padding": "same_lower"}),
        (True, ((5, 6, 2, 8), (2, 3, 8, 3)), {"dimension_numbers": ("WHNC", "IHOW", "CWNH")}),
        (True, ((2, 9, 8), (3, 2, 8)), SEQUENCE | {"rhs_dilation": (2,), "padding": [(4, 0)]}),
        (True, ((2, 8, 9), (8, 2, 3)), SEQUENCE | {"dimension_numbers": ("NCW", "OIW", "WNC")}),
        (False, (X, (3, 3, 8, 8)), {"feature_group_count": 1}),
        (False, (X, (3, 3, 8, 8)), {"feature_group_count": 1, "batch_group_count": 2}),
        (False, (X, W), {"lhs_dilation": (2, 2), "padding": ((1, 1), (1, 1))}),  # It also has window_strides.
        (False, (X, W), {"padding": ((-1, 0), (0, 0))}),
        (False, ((1, 8, 3, 3, 3), (8, 2, 2, 2, 2)), {"window_strides": (1, 1, 1), "dimension_numbers": None}),
    ],
)
def test_drop_in(is_supported, shapes, changes):
    function, arrays = partial(drop_in, **changes), create_arrays(*shapes)
    assert_equivalent(add_gradients, function, partial(lax_conv, **changes), *arrays)
    assert get_kernel_tasks(function, *arrays) == ["conv2d"] * is_supported


@pytest.mark.parametrize(
    ("shapes", "changes"),
    [
        ((X, W), {"padding": ((1, 2), (2, 2))}),
        ((X, (2, 3, 2, 12)), {"lhs_dilation": (3, 1), "rhs_dilation": (1, 2), "padding": ((3, 6), (-1, 5))}),
        (((2, 4, 6, 5), (8, 1, 4, 4)), {"dimension_numbers": None, "padding": ((2, 2), (0, 4))}),
        (((2, 9, 8), (3, 2, 8)), SEQUENCE | {"window_strides": [1], "lhs_dilation": [2], "padding": [(2, 1)]}),
    ],
)
def test_transposed_convolution_runs_as_an_input_gradient(shapes, changes):
    changes = {"window_strides": (1, 1), "lhs_dilation": (2, 2)} | changes
    function, arrays = partial(drop_in, **changes), create_arrays(*shapes)
    assert_equivalent(add_gradients, function, partial(lax_conv, **changes), *arrays)
    assert get_kernel_tasks(function, *arrays) == ["conv2d_grad_input"]


@pytest.mark.parametrize("changes", [{"window_strides": (2.0, 2.0)}, {"feature_group_count": 4.0}])
def test_drop_in_cache_distinguishes_floats_from_ints(changes):
    arrays = create_arrays(X, W)
    drop_in(*arrays)
    assert get_outcome(partial(drop_in, **changes), arrays) == get_outcome(partial(lax_conv, **changes), arrays)


def get_outcome(function, arrays):
    """Return the kernels that `function` lowers to, or the type of its error."""
    try:
        return get_kernel_tasks(function, *arrays)
    except (TypeError, ValueError, NotImplementedError) as error:
        return type(error)


@pytest.mark.parametrize(("dtype", "result"), [("complex64", None), ("int32", None), ("bfloat16", jnp.float32)])
def test_drop_in_falls_back_for_other_dtypes(dtype, result):
    arrays = [(4 * array).astype(dtype) for array in create_arrays(X, W)]
    actual, expected = (f(*arrays, preferred_element_type=result) for f in (drop_in, lax_conv))
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_drop_in_takes_zipped_padding():
    x, w = create_arrays(X, W)
    assert_close(drop_in(x, w, padding=zip((0, 1), (1, 1), strict=True)), lax_conv(x, w))


def test_drop_in_under_vmap_and_second_order():
    assert_equivalent(lambda f: jax.vmap(add_gradients(f)), drop_in, lax_conv, *create_arrays((3, *X), (3, *W)))
    assert_equivalent(lambda f: jax.hessian(create_loss(f), 1), drop_in, lax_conv, *create_arrays(X, W))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_drop_in_falls_back_for_other_devices(platform):
    text = jax.jit(add_gradients(drop_in)).trace(*create_arrays(X, W)).lower(lowering_platforms=(platform,)).as_text()
    assert "@tvmconv" not in text
    assert text.count("stablehlo.convolution") == 3


@pytest.mark.parametrize("changes", [{"feature_group_count": 2}, {"padding": (1, 1)}, {"window_strides": (1,) * 4}])
def test_drop_in_refuses_what_lax_refuses(changes):
    arrays = create_arrays(X, W)
    with pytest.raises((TypeError, ValueError)) as expected_error:
        lax_conv(*arrays, **changes)
    with pytest.raises(expected_error.type, match=re.escape(str(expected_error.value))):
        drop_in(*arrays, **changes)


def test_flax_linen_model():
    def create_model(function):
        layer = partial(nn.Conv, 8, conv_general_dilated=function)
        return nn.Sequential([layer((1, 1)), nn.relu, layer((3, 3), 2, feature_group_count=4), nn.relu, layer((1, 1))])

    function, lax_function = create_model(tj.conv_general_dilated), create_model(None)
    [x] = create_arrays((*X[:3], 3))
    weights = jax.jit(lax_function.init)(jax.random.key(0), x)
    assert_equivalent(add_gradients, function.apply, lax_function.apply, weights, x)
    assert get_kernel_tasks(function.apply, weights, x) == ["conv2d"]


def test_flax_nnx_layer():
    layer = partial(nnx.Conv, 8, 8, (3, 3), 2, feature_group_count=4)
    function, lax_function = (
        layer(conv_general_dilated=tj.conv_general_dilated, rngs=nnx.Rngs(0)),
        layer(rngs=nnx.Rngs(0)),
    )
    [x] = create_arrays(X)
    assert_close(function(x), lax_function(x))
    assert get_kernel_tasks(lambda x: function(x), x) == ["conv2d"]


SHARDED = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
from test_jax import *

x, w, bias = create_arrays(X, W, BIAS)
expected = add_gradients(lax_conv)(x, w)
bias_gradient = jax.grad(lambda bias: jnp.sin(lax_conv(x, w) + bias).sum())(bias)
with jax.set_mesh(jax.make_mesh((2,), ("data",))):
    x = jax.device_put(x, jax.P("data"))
    for function in conv, drop_in:
        split = jax.shard_map(function, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
        assert get_kernel_tasks(split, x, w) == ["conv2d"]
        actual = jax.jit(jax.grad(create_loss(split), (0, 1)))(x, w)
        assert_close(actual, jax.jit(jax.grad(create_loss(lax_conv), (0, 1)))(jax.device_put(x, jax.P()), w))
    split = jax.shard_map(conv, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data"))
    assert_close(jax.jit(jax.grad(create_loss(split), 2))(x, w, bias), bias_gradient)
    assert_close(drop_in(x, w), expected[0])
    assert_close(conv(x, w), expected[0])
    assert get_kernel_tasks(drop_in, x, w) == ["conv2d"]
    assert jax.typeof(pool(conv(x, w), return_indices=True)[1]).sharding == jax.typeof(x).sharding

cases = [
    (run_block, run_lax_block, (X, W, BIAS), (jax.P("data"), jax.P(), jax.P())),
    (conv, lax_conv, (X, W), (jax.P(None, "data"), jax.P(None, None, None, "data"))),
    (drop_in, lax_conv, (X, W), (jax.P("data"), jax.P())),
    (jax.vmap(conv, (0, None)), jax.vmap(lax_conv, (0, None)), ((4, *X), W), (jax.P("data"), jax.P())),
    (jax.vmap(conv, (0, None)), jax.vmap(lax_conv, (0, None)), ((3, *X), W), (jax.P(None, "data"), jax.P())),
    (jax.vmap(conv, (None, 0)), jax.vmap(lax_conv, (None, 0)), (X, (4, *W)), (jax.P(), jax.P("data"))),
    (jax.vmap(conv, (None, 0)), jax.vmap(lax_conv, (None, 0)), (X, (3, *W)), (jax.P("data"), jax.P())),
]
for function, lax_function, shapes, specs in cases:
    arrays, indices = create_arrays(*shapes), range(len(shapes))
    expected = jax.jit(jax.grad(create_loss(lax_function), indices))(*arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        arrays = jax.device_put(tuple(arrays), specs)
        actual = jax.jit(jax.grad(create_loss(function), indices))(*arrays)
    assert_close(actual, expected)
    assert list(map(jax.typeof, actual)) == list(map(jax.typeof, arrays)), specs
"""


def test_two_devices():
    subprocess.run([sys.executable, "-c", SHARDED], cwd=Path(__file__).parent, check=True, timeout=300)


def test_the_example_learns():
    losses = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jax_training.py"))["train"](steps=40)
    assert losses[-1] < losses[0] / 2
