"""Checks `gradient` against finite differences, and against TVM's own lowering."""

import numpy as np
import tvm
from tvm import sym, te, tirx

from tvmconv.autodiff import gradient
from tvmconv.schedules.ir.expressions import substitute
from tvmconv.verification.evaluation import evaluate_tensors

BATCH = tirx.Var("n", "int64")
WIDTH = tirx.Var("m", "int32")
SIZES = {BATCH: tirx.const(3), WIDTH: tirx.const(4)}
STEP_SIZE = 1e-6


def get_shape(tensor):
    return tuple(int(sym.Analyzer().simplify(size)) for size in substitute(list(tensor.shape), SIZES))


def run_with_tvm(tensors, arrays, outputs):
    """Return the values of `outputs`, from TVM's own lowering."""
    module = tirx.build(te.create_prim_func([*tensors, *outputs]), "llvm")
    results = [tvm.runtime.tensor(np.full(get_shape(output), 77, str(output.dtype))) for output in outputs]
    module(*(tvm.runtime.tensor(np.array(array)) for array in arrays), *results)
    return [result.numpy() for result in results]


def create_placeholder(*shape, name="x"):
    return te.placeholder(shape, "float64", name)


def compute_central_difference(output, tensors, arrays, variable, step):
    results = []
    for sign in (1, -1):
        pairs = zip(tensors, arrays, strict=True)
        perturbed = [array + sign * step if tensor is variable else array for tensor, array in pairs]
        results += evaluate_tensors([output], tensors, perturbed)
    return (results[0] - results[1]) / 2


def check_gradient(output, inputs, constants=(), *, order=2, low=-1.0, high=1.0, seed=0, build=True):
    """Compare each order of gradient with central differences of the previous order, along random directions.

    `constants` has (tensor, array) pairs. With `build`, TVM must compute the same values as the NumPy evaluator.
    """
    random = np.random.default_rng(seed)
    tensors = [*inputs, *(tensor for tensor, _ in constants)]
    arrays = [*(random.uniform(low, high, get_shape(x)) for x in inputs), *(array for _, array in constants)]
    all_gradients, outputs = [], [output]
    for _ in range(order):
        next_outputs = []
        for y in outputs:
            variables = [x for x in tensors if str(x.dtype) == "float64"][: len(inputs) + 1]
            head, weights = create_placeholder(*y.shape, name="head"), random.uniform(-1, 1, get_shape(y))
            gradients = gradient(y, variables, head)
            results = evaluate_tensors(gradients, [*tensors, head], [*arrays, weights])
            for x, result in zip(variables, results, strict=True):
                assert result.shape == get_shape(x)
                step = random.uniform(-STEP_SIZE, STEP_SIZE, get_shape(x))
                expected = np.sum(compute_central_difference(y, tensors, arrays, x, step) * weights) / STEP_SIZE
                actual = np.sum(result * step) / STEP_SIZE
                np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, equal_nan=False)
            tensors.append(head)
            arrays.append(weights)
            next_outputs += gradients
        all_gradients += next_outputs
        outputs = next_outputs
    if build:
        results = run_with_tvm(tensors, arrays, all_gradients)
        for actual, expected in zip(results, evaluate_tensors(all_gradients, tensors, arrays), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
