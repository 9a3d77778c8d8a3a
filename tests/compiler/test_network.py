"""The interface of `tvmconv.compile` and `Network`."""

import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from network_models import SHAPE, WEIGHTS, assert_close, compute_conv, create_conv_model, save_model, write_tuning_log
from onnx_models import create_array, create_model
from probes import run_in_child, run_script

import tvmconv
from tvmconv.compiler import network as network_module

X, A, B = create_array(*SHAPE), create_array(2, 3), create_array(2, 3, seed=1)
LARGE_SHAPE = (1, 4, 64, 64)
EXTERNAL_DATA = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


@pytest.fixture(scope="module")
def network():
    return tvmconv.compile(create_conv_model())


@pytest.fixture(scope="module")
def large_network():
    """It has an arena, parallel stages, and a result whose memory is recycled."""
    return tvmconv.compile(create_conv_model(LARGE_SHAPE))


@pytest.fixture(scope="module")
def pair_network():
    return tvmconv.compile(create_pair_model())


@pytest.fixture
def compiled_shapes(monkeypatch, tmp_path):
    """The first input's shape in each compilation, with an empty disk cache."""
    shapes, compile_network = [], network_module.compile_network

    def record_compilation(plan, *arguments):
        shapes.append(plan.inputs[0].shape)
        return compile_network(plan, *arguments)

    monkeypatch.setenv("TVMCONV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(network_module, "compile_network", record_compilation)
    return shapes


def create_pair_model(shape=(2, 3)):
    return create_model("d = Sub(b, a)  p = Mul(a, b)", {"b": shape, "a": shape}, outputs="p d")


def create_relu_model(shape):
    return create_model("y = Relu(x)", {"x": shape})


def test_signature_and_repr(pair_network):
    assert pair_network.inputs == (("b", (2, 3), "float32"), ("a", (2, 3), "float32"))
    assert [(info.name, info.shape, info.dtype) for info in pair_network.outputs] == [
        (name, (2, 3), "float32") for name in "pd"
    ]
    assert "('b': float32 2x3, 'a': float32 2x3) -> ('p': float32 2x3, 'd': float32 2x3)" in repr(pair_network)


def test_inputs_by_position_and_by_name(pair_network):
    for results in pair_network(B, A), pair_network(B, a=A), pair_network(a=A, b=B), pair_network({"a": A, "b": B}):
        assert isinstance(results, tuple)
        np.testing.assert_array_equal(results, [A * B, B - A])


@pytest.mark.parametrize("name", ["out", "self", "values"])
def test_an_input_may_have_the_name_of_a_parameter(name):
    network = tvmconv.compile(create_model(f"y = Neg({name})", {name: (2, 3)}))
    np.testing.assert_array_equal(network(**{name: A}), -A)


@pytest.mark.parametrize(
    ("values", "named", "error_type", "message"),
    [
        ((B,), {}, TypeError, r"\['b', 'a'\].* 1 by position"),
        ((B, A, A), {}, TypeError, "3 by position"),
        ((B,), {"b": A}, TypeError, r"\['b'\] by name"),
        ((B, A), {"c": A}, TypeError, r"\['c'\] by name"),
        ((B, A.T), {}, ValueError, "'a' has shape 3x2, but must be 2x3"),
        ((B, A[None]), {}, ValueError, "'a' has shape 1x2x3"),
        ((B.astype("float64"), A), {}, TypeError, "'b' has dtype float64, but must be float32"),
        ((B, None), {}, TypeError, "'a' has dtype object"),
        ((B, np.ma.masked_less(A, 0)), {}, ValueError, "'a' has masked elements"),
    ],
)
def test_invalid_inputs(pair_network, values, named, error_type, message):
    pair_network(B, A)
    with pytest.raises(error_type, match=message):
        pair_network(*values, **named)


def create_unaligned_copy(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        create_unaligned_copy,
        memoryview,
        lambda x: x.astype(">f4"),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.append(np.float32(0), x)[1:].reshape(x.shape),
    ],
    ids=["Fortran order", "unaligned", "memoryview", "big-endian", "negative stride", "read-only", "offset"],
)
def test_any_memory_layout(network, convert):
    result = network(convert(X))
    assert_close(result, compute_conv(X))
    assert result.flags.c_contiguous and result.ctypes.data % 64 == 0


def test_torch_tensors(network):
    torch = pytest.importorskip("torch")
    x, out = torch.from_numpy(X).contiguous(memory_format=torch.channels_last), torch.empty(1, 8, 6, 6)
    network(x, out=out)
    assert_close(out.numpy(), compute_conv(X))


def test_jax_arrays(network):
    assert_close(network(pytest.importorskip("jax").numpy.asarray(X)), compute_conv(X))


def test_out(network, pair_network):
    for out in np.empty((1, 8, 6, 6), "float32"), np.empty((1, 8, 6, 12), "float32")[..., ::2]:
        assert network(x=X, out=out) is out
        assert_close(out, compute_conv(X))
    product, difference = np.empty((2, 2, 3), "float32")
    assert pair_network(B, A, out=(product, difference))[1] is difference
    np.testing.assert_array_equal([product, difference], [A * B, B - A])
    assert pair_network(B, B, out=(None, difference))[1] is difference and not difference.any()


def test_an_overlapping_out_is_rejected_before_any_write(pair_network):
    a, other = A.copy(), np.zeros_like(A)
    for out in a, (other, a[::-1]), (other, other):
        with pytest.raises(ValueError, match="overlaps"):
            pair_network(B, a, out=out)
    with pytest.raises(ValueError, match="overlaps x"):
        tvmconv.compile(create_relu_model((2, 3)))(a, out=a)
    assert np.array_equal(a, A) and not other.any()


def test_later_calls_keep_earlier_results(large_network):
    inputs = [create_array(*LARGE_SHAPE, seed=seed) for seed in range(6)]
    for x, view in zip(inputs, [large_network(x)[0, 1:] for x in inputs], strict=True):
        assert_close(view, compute_conv(x)[0, 1:])


def test_outputs_share_no_memory_with_inputs_or_constants():
    model = create_model("y = Identity(x)  z = Identity(x)  c = Neg(w)", {"x": (2, 3)}, {"w": B}, outputs="y z c")
    network, x = tvmconv.compile(model), A.copy()
    for result in network(x):
        result[...] = 0
    np.testing.assert_array_equal(network(x), [A, A, -B])


def test_scalars_empty_tensors_and_no_inputs():
    result = tvmconv.compile(create_relu_model(()))(np.float32(2))
    assert isinstance(result, np.ndarray) and result.shape == () and result == 2
    empty = np.empty((0, *SHAPE[1:]), "float32")
    model = create_conv_model(("n", *SHAPE[1:]))
    assert tvmconv.compile(model)(empty).shape == (0, 8, 6, 6)
    np.testing.assert_array_equal(tvmconv.compile(create_model("y = Neg(w)", {}, {"w": A}))(), -A)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16"])
def test_inputs_and_outputs_keep_their_dtype(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    np.testing.assert_array_equal(tvmconv.compile(create_model("y = Transpose(x)", {"x": x}))(x), x.T, strict=True)


def test_each_new_shape_compiles_once(compiled_shapes, monkeypatch):
    monkeypatch.setattr(network_module, "MAX_LOADED_SHAPES", 2)
    network = tvmconv.compile(create_relu_model(("n", 3)))
    assert network.inputs[0].shape == ("n", 3) and compiled_shapes == []
    for row_count in 1, 2, 1, 5, 1, 2:
        x = create_array(row_count, 3)
        np.testing.assert_array_equal(network(x), x.clip(0))
    assert compiled_shapes == [(1, 3), (2, 3), (5, 3)]
    with pytest.raises(ValueError, match="has shape 3x2, but must be nx3"):
        network(A.T)


@pytest.mark.parametrize("shapes", [[(2, 3)], [[2, np.int64(3)]], {"x": (2, 3)}, (2, 3), [np.array([2, 3])]])
def test_forms_of_shapes(shapes):
    network = tvmconv.compile(create_relu_model(("n", None)), shapes)
    assert network.inputs[0].shape == network.outputs[0].shape == (2, 3)
    with pytest.raises(ValueError, match="must be 2x3"):
        network(A[:1])


def test_shapes_may_name_some_inputs():
    network = tvmconv.compile(create_pair_model(("n", 3)), {"a": (2, 3)})
    assert [info.shape for info in network.inputs] == [("n", 3), (2, 3)]
    np.testing.assert_array_equal(network(B, A)[1], B - A)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"shapes": [(2, 3)]}, ValueError, "one shape for each"),
        ({"shapes": {"c": (2, 3)}}, ValueError, "no input 'c'"),
        ({"shapes": {"a": (2, 4)}}, ValueError, "must be nx3"),
        ({"shapes": {"a": (-1, 3)}}, ValueError, "-1"),
        ({"shapes": {"a": (2.0, 3)}}, TypeError, "2.0"),
        ({"shapes": {"a": "2x3"}}, TypeError, "tuple of ints"),
        ({"shapes": [(2, 3), (4, 3)]}, ValueError, "cannot compile"),
        ({"outputs": []}, TypeError, "non-empty list"),
        ({"outputs": 1}, TypeError, "list of tensor names"),
        ({"outputs": ["d", "d"]}, ValueError, "'d' is selected more than once"),
        ({"outputs": ["q"]}, ValueError, "no tensor is named 'q'"),
        ({"target": "raspbery-pi-4"}, ValueError, "raspberry-pi-4"),
    ],
)
def test_invalid_options(options, error_type, message):
    with pytest.raises(error_type, match=message):
        tvmconv.compile(create_pair_model(("n", 3)), **options)


def test_outputs_cut_the_model():
    model = create_model("n = Neg(x)  r = Relu(n)  [tail] y = NonZero(r)", {"x": (2, 3)})
    with pytest.raises(ValueError, match="NonZero 'tail'"):
        tvmconv.compile(model)
    np.testing.assert_array_equal(tvmconv.compile(model, outputs=["r", "n"])(A), [(-A).clip(0), -A])
    np.testing.assert_array_equal(tvmconv.compile(model, outputs="n")(A), -A)


def test_a_network_for_another_cpu_is_only_validated(compiled_shapes):
    target = "raspberry-pi-4" if os.uname().machine == "x86_64" else "x86-64-v3"
    network = pickle.loads(pickle.dumps(tvmconv.compile(create_conv_model(), target=target)))
    assert network.outputs[0].shape == (1, 8, 6, 6)
    with pytest.raises(RuntimeError, match="cannot run here"):
        network(X)
    assert compiled_shapes == []


def test_concurrent_calls(large_network, compiled_shapes):
    inputs = [create_array(*LARGE_SHAPE, seed=seed) for seed in range(8)]
    expected = list(map(large_network, inputs))
    symbolic_network = tvmconv.compile(create_relu_model(("n", 3)))
    with ThreadPoolExecutor(8) as executor:
        np.testing.assert_array_equal(list(executor.map(large_network, inputs * 10)), expected * 10)
        np.testing.assert_array_equal(list(executor.map(symbolic_network, [A] * 8)), [A.clip(0)] * 8)
    assert compiled_shapes == [(2, 3)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_and_compiles_with_any_thread_count(large_network):
    x = create_array(*LARGE_SHAPE)
    expected = large_network(x)

    def check_child():
        for thread_count in 1, 2, 5:
            tvmconv.set_num_threads(thread_count)
            np.testing.assert_array_equal(large_network(x), expected)
        np.testing.assert_array_equal(tvmconv.compile(create_relu_model((1, 3)))(A[:1]), A[:1].clip(0))

    assert run_in_child(check_child) == 0


def test_later_calls_allocate_no_arrays(large_network):
    x = create_array(*LARGE_SHAPE)
    large_network(x)
    tracemalloc.start()
    try:
        for _ in range(5):
            large_network(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < min(x.nbytes, large_network.arena_bytes)


def test_tensors_that_exceed_the_memory_are_rejected(compiled_shapes, monkeypatch):
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 2**16 if name == "SC_PHYS_PAGES" else sysconf(name))
    with pytest.raises(ValueError, match=r"needs 8,192 MiB for its tensors"):
        tvmconv.compile(create_relu_model((2**15, 2**15)))
    assert compiled_shapes == []


def test_pickling(tmp_path):
    path = save_model(tmp_path / "model.onnx", create_conv_model(("n", *SHAPE[1:])))
    original = tvmconv.compile(path, [SHAPE], outputs=["c"])
    original.logs = (write_tuning_log(tmp_path / "tuning.log", original),)
    content = pickle.dumps(original)
    path.unlink()
    network = pickle.loads(content)
    assert network.inputs[0].shape == SHAPE and any(stage.tuned for stage in network.stages)
    assert_close(network(X), compute_conv(X, activation=None))


def test_the_cache_follows_the_content_of_the_model(tmp_path, compiled_shapes):
    path = tmp_path / "model.onnx"
    for weights in WEIGHTS, -WEIGHTS, WEIGHTS:
        os.utime(save_model(path, create_conv_model(weights=weights)), (0, 0))
        assert_close(tvmconv.compile(path)(X), compute_conv(X, weights))
    assert len(compiled_shapes) == 2


def test_the_cache_follows_external_data(tmp_path):
    path = save_model(tmp_path / "model.onnx", create_conv_model(("n", *SHAPE[1:])), **EXTERNAL_DATA)
    old_network = tvmconv.compile(path)
    old_network(X)
    (tmp_path / "weights.bin").write_bytes((-WEIGHTS).tobytes())
    assert_close(tvmconv.compile(path)(X), compute_conv(X, -WEIGHTS))
    assert_close(old_network(X), compute_conv(X))
    with pytest.raises(ValueError, match=r"'weights\.bin' has changed"):
        old_network(np.tile(X, (2, 1, 1, 1)))


def test_the_cache_follows_tuning_logs(tmp_path, network):
    def get_tuned_configs():
        return [dict(stage.configs[-1]) for stage in tvmconv.compile(create_conv_model()).stages if stage.tuned]

    with tvmconv.apply_history_best(write_tuning_log(tmp_path / "tuning.log", network)):
        first_configs = get_tuned_configs()
        write_tuning_log(tmp_path / "tuning.log", network, config_index=2)
        second_configs = get_tuned_configs()
    assert len(first_configs) == len(second_configs) == 1 and first_configs != second_configs
    assert get_tuned_configs() == []


def test_a_cached_load_imports_no_importer_graph_or_template(tmp_path):
    path = save_model(tmp_path / "model.onnx", create_conv_model())
    tvmconv.compile(path)
    run_script(f"""
        import sys, numpy, tvmconv
        assert tvmconv.compile({str(path)!r})(numpy.ones({SHAPE}, "float32")).shape == (1, 8, 6, 6)
        unexpected = {{"onnx", "onnx_ir", "tvmconv.graph.node", "tvmconv.schedules.registry"}} & sys.modules.keys()
        assert not unexpected, unexpected
    """)
