"""`build`: kernels, configs, targets, users' expressions and the in-memory cache."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tvmconv
from tvmconv import Conv2d, MaxPool2d, build, reference, runtime
from tvmconv.compiler.kernel import clear_caches
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain import targets
from tvmconv.toolchain.targets import get_unsupported_reason, resolve_target

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-3, 4, shape).astype("float32") for shape in ((2, 6, 7, 8), (3, 3, 2, 8)))
OP = Conv2d(X.shape, W.shape, padding="SAME")
Y = reference.conv2d(X, W, padding="SAME")
ON_X86 = platform.machine() == "x86_64"


@pytest.fixture
def loaded_keys(monkeypatch):
    """The keys of the kernels that are loaded, starting from an empty in-memory cache."""
    keys, load = [], runtime.load_kernel
    monkeypatch.setattr(runtime, "load_kernel", lambda key, *rest: keys.append(key) or load(key, *rest))
    clear_caches()
    return keys


def test_one_kernel_serves_every_batch(loaded_keys):
    kernel = build(OP)
    assert build(OP.with_batch(5), target="HOST") is kernel
    for batch in 2, 1, 0:
        np.testing.assert_array_equal(kernel(X[:batch], W), Y[:batch])
        np.testing.assert_array_equal(tvmconv.conv2d(X[:batch], W, padding=1), Y[:batch])
    assert len(loaded_keys) == 1


def test_concurrent_first_calls_load_once(loaded_keys):
    with ThreadPoolExecutor(6) as pool:
        for y in pool.map(lambda _: tvmconv.conv2d(X, W, padding="SAME"), range(6)):
            np.testing.assert_array_equal(y, Y)
    assert len(loaded_keys) == 1


def test_a_kernel_checks_its_arrays():
    kernel = build(OP)
    with pytest.raises(TypeError, match=r"takes 2 arrays \(x, w\), not 1"):
        kernel(X)
    with pytest.raises(ValueError, match=r"x has shape \(2, 5, 7, 8\)"):
        kernel(X[:, 1:], W)
    with pytest.raises(TypeError, match="w has dtype float64"):
        kernel(X, W.astype("float64"))
    with pytest.raises(ValueError, match=r"dy has shape \(1, 6, 7, 8\)"):
        build(OP.grad_filter())(X, X[:1])


def test_configs(loaded_keys):
    default = build(OP).config
    assert default.origin == "default rules" and default in OP.space()
    with pytest.raises(TypeError):
        default["knob"] = 1
    other_config = next(config for config in OP.space() if config != default)
    kernel = build(OP, config=other_config)
    assert kernel.config == other_config and kernel.config.origin == "explicit"
    assert len(set(loaded_keys)) == 2
    np.testing.assert_array_equal(kernel(X, W), Y)
    with pytest.raises(ValueError, match="no_such_knob"):
        build(OP, config={"no_such_knob": 1})
    with pytest.raises(TypeError, match="config"):
        build(OP, config=17)


def test_each_stage_has_its_own_config(loaded_keys):
    op, dy = MaxPool2d(X.shape, 2).grad_input(), X[:, :3, :3]
    first, primary = (default := build(op)).configs
    assert primary is default.config and (first.template, first.origin) == ("window", "default rules")
    first_space = Program(*op.tensors(), Machine.from_target(default.target)).schedulers[0].get_search_space()
    kernel = build(op, config=[first_space[1], None])
    assert kernel.configs == (first_space[1], primary) and kernel.source() != default.source()
    assert [config.origin for config in kernel.configs] == ["explicit", "default rules"]
    assert len(set(loaded_keys)) == 2
    np.testing.assert_array_equal(kernel(dy, X), reference.max_pool2d_grad(dy, X, 2))
    with pytest.raises(ValueError, match=r"length 1.*has 2 \(window, window\)"):
        build(op, config=[None])
    with pytest.raises(TypeError, match=r"config\[1\]"):
        build(op, config=[None, 17])


def test_a_disk_cache_hit_does_not_analyze_the_program(monkeypatch):
    build(OP)
    clear_caches()
    monkeypatch.setattr(Program, "__init__", lambda *_: pytest.fail("the program was analyzed"))
    np.testing.assert_array_equal(build(OP)(X, W), Y)


def test_a_redefined_workload_does_not_reuse_the_cached_kernel():
    for factor in 2, 3:

        @dataclass(frozen=True)
        class Scaling(tvmconv.Workload):
            input_shape: tuple

            def apply(self, x, factor=factor):
                return (te.compute(x.shape, lambda *i: x(*i) * factor),)

        np.testing.assert_array_equal(build(Scaling(X.shape))(X), X * factor)


def test_gradients_of_a_layer_are_those_of_its_convolution():
    layer = Conv2d(X.shape, W.shape, padding="SAME", bias=True, activation="relu")
    assert (layer.grad_input(), layer.grad_filter()) == (OP.grad_input(), OP.grad_filter())
    np.testing.assert_array_equal(
        build(layer.grad_input())(X, W), reference.conv2d_grad_input(X, W, X.shape, padding=1)
    )
    np.testing.assert_array_equal(
        build(layer.grad_filter())(X, X), reference.conv2d_grad_filter(X, X, W.shape, padding=1)
    )


@pytest.mark.parametrize("saved", [{}, {"return_indices": True}, {"return_workspace": True}], ids=str)
def test_the_three_pool_gradients(saved):
    x = np.where(X < 2, -np.inf, X)  # Ties, and windows whose argmax must not be in the padding.
    options = {"window": (3, 2), "stride": 2, "padding": 1}
    op = MaxPool2d(x.shape, **options, **saved)
    y, saved_array = build(op)(x) if saved else (build(op)(x), x)
    np.testing.assert_array_equal(y, reference.max_pool2d(x, **options))
    dy = np.arange(y.size, dtype="float32").reshape(y.shape)
    np.testing.assert_array_equal(build(op.grad_input())(dy, saved_array), reference.max_pool2d_grad(dy, x, **options))


def test_a_kernel_rejects_pool_indices_outside_their_windows():
    op = MaxPool2d(X.shape, 2, return_indices=True)
    y, indices = build(op)(X)
    indices[1, 0, 0, 0] = 2
    with pytest.raises(ValueError, match="window"):
        build(op.grad_input())(y, indices)


@pytest.mark.parametrize("name", ["host", *targets.TARGETS])
def test_every_target_name_resolves(name):
    target = resolve_target(name.upper())
    assert tvm.target.codegen.llvm_is_valid_cpu(target.attrs["mcpu"], target.attrs["mtriple"])
    assert dict(resolve_target(target).export()) == dict(target.export())


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("raspbery-pi-4", ValueError, "did you mean raspberry-pi-4"),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a27"}, ValueError, "did you mean.*cortex-a7"),
        ({"kind": "cuda"}, ValueError, "'llvm'"),
        (None, TypeError, "target must be"),
    ],
)
def test_bad_targets(target, error, message):
    with pytest.raises(error, match=message):
        build(OP, target=target)


def test_a_kernel_for_another_cpu_shows_its_source_but_does_not_run():
    kernel = build(OP, target="raspberry-pi-4" if ON_X86 else "x86-64-v3")
    assert ("fmla" if ON_X86 else "vfmadd") in kernel.source("ASM")
    assert "target triple" in kernel.source("ll")
    assert "prim_func" in kernel.source("tir")
    with pytest.raises(RuntimeError, match="cannot run here"):
        kernel(X, W)
    with pytest.raises(ValueError, match="'asm'"):
        kernel.source("c")


@pytest.mark.skipif(not ON_X86, reason="hides an x86 feature")
def test_a_feature_that_the_cpu_hides_is_not_used(monkeypatch):
    monkeypatch.setitem(targets.__cpu_features__, "AVX2", False)
    assert "avx2" in get_unsupported_reason(resolve_target("x86-64-v3"))
    host = targets._create_host_target()
    assert "avx2" not in tvm.target.codegen.llvm_get_cpu_features(host)
    assert get_unsupported_reason(host) is None


def test_an_expression_and_its_gradients():
    x = te.placeholder((tirx.Var("n", "int64"), *X.shape[1:]), name="x")
    w, dz = te.placeholder(W.shape, name="w"), te.placeholder(x.shape, name="dz")
    y = tvmconv.te.conv2d(x, w, padding="SAME")
    z = te.compute(y.shape, lambda *i: y(*i) * y(*i))
    np.testing.assert_array_equal(build(z, [x, w])(X, W), Y * Y)
    dx, dw = build(tvmconv.gradient(z, [x, w], head=dz), [x, w, dz])(X, W, X)
    np.testing.assert_array_equal(dx, reference.conv2d_grad_input(2 * Y * X, W, X.shape, padding=1))
    np.testing.assert_array_equal(dw, reference.conv2d_grad_filter(X, 2 * Y * X, W.shape, padding=1))


def test_expressions_share_a_key_only_if_they_are_the_same(loaded_keys):
    def build_scaling(factor):
        x = te.placeholder((tirx.Var("n", "int64"),), "float64")
        return build(te.compute((2 * x.shape[0],), lambda i: x[i // 2] * tirx.const(factor, "float64")), [x])

    for factor in 0.1, float(np.nextafter(0.1, 1)), 0.1:
        np.testing.assert_array_equal(build_scaling(factor)(np.ones(3)), np.full(6, factor))
    assert loaded_keys[0] == loaded_keys[2] != loaded_keys[1]


def test_bad_expressions():
    x, w = te.placeholder(X.shape, name="x"), te.placeholder(W.shape, name="w")
    y = tvmconv.te.conv2d(x, w)
    for arguments, error, message in [
        ((y, [x]), ValueError, "reads w"),
        ((y, [x, w, x]), ValueError, "x is listed twice"),
        ((x, [x]), ValueError, "x is a placeholder"),
        ((te.compute((tirx.Var("m", "int64"),), lambda i: i), []), ValueError, "uses m"),
        ((y,), TypeError, "inputs must be"),
        ((OP, "host"), TypeError, "by name"),
        (("conv2d",), TypeError, "Conv2d"),
    ]:
        with pytest.raises(error, match=message):
            build(*arguments)
