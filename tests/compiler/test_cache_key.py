import itertools
import subprocess
import sys

import numpy as np
import pytest
from tvm import te, tirx

import tvmconv
from tvmconv.compiler.cache_key import hash_expression


def define_expression(constant=2.0, dtype="float32", reducer=te.sum, reverse=False, function=te.exp, transpose=False):
    # Equal names, so that only the structure distinguishes the tensors and the axes.
    a, b = (te.placeholder((4, 4), dtype, "a") for _ in range(2))
    r = te.reduce_axis((0, 4), "i")

    def compute_row(i):
        return reducer(function(a[r, i] if transpose else a[i, r]) - tirx.Mul(b[i, r], tirx.const(constant, dtype)), r)

    return [b, a] if reverse else [a, b], te.compute((4,), compute_row)


VARIANTS = [
    {},
    {"constant": float(np.nextafter(np.float32(2), np.float32(3)))},
    {"constant": 0.0},
    {"constant": -0.0},
    {"dtype": "float64"},
    {"dtype": "float16"},
    {"dtype": "bfloat16"},
    {"reducer": te.max},
    {"reducer": te.min},
    {"reducer": te.comm_reducer(lambda a, b: te.max(a, b), lambda dtype: tirx.const(0, dtype), "max")},
    {"reverse": True},
    {"function": te.tanh},
    {"transpose": True},
]


def test_expressions_that_differ_in_one_detail_have_different_keys():
    keys = [hash_expression(define_expression(**variant)) for variant in VARIANTS]
    assert [(VARIANTS[i], VARIANTS[j]) for (i, a), (j, b) in itertools.combinations(enumerate(keys), 2) if a == b] == []


def test_the_same_definition_has_the_same_key_in_another_process():
    script = f"import runpy; g = runpy.run_path({__file__!r}); print(g['hash_expression'](g['define_expression']()))"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == hash_expression(define_expression())


def test_a_deep_expression_with_shared_operands_is_hashed_without_recursion():
    def define_chain(depth):
        value = tirx.Var("x", "float32")
        for _ in range(depth):
            value = tirx.Mul(value, value)
        return value

    assert hash_expression(define_chain(2000)) != hash_expression(define_chain(2001))


@pytest.mark.parametrize("variant", [{}, {"constant": 3.0}, {"reducer": te.max}, {"reverse": True}])
def test_similar_expressions_do_not_load_each_others_kernel(variant):
    inputs, output = define_expression(**variant)
    arrays = list(np.random.default_rng(0).random((2, 4, 4), "f"))
    a, b = reversed(arrays) if variant.get("reverse") else arrays
    terms = np.exp(a) - b * variant.get("constant", 2)
    expected = terms.max(1) if "reducer" in variant else terms.sum(1)
    np.testing.assert_allclose(tvmconv.build(output, inputs)(*arrays), expected, rtol=1e-5, atol=1e-6)
