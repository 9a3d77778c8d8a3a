"""The size of a gradient is linear in the DAG of its expression, at any depth."""

import numpy as np
import pytest
from autodiff_checks import check_gradient, create_placeholder
from tvm import te, tirx

import tvmconv
from tvmconv.autodiff import NotDifferentiableError, gradient, maximum
from tvmconv.schedules.ir.expressions import collect_nodes, get_node_id, get_operands
from tvmconv.verification.evaluation import evaluate_tensors

STEPS = {
    "newton": lambda value, x, i: (value + x[i] / value) * 0.5,
    "max": lambda value, x, i: te.max(te.sin(value) + 0.3, value * x[i]),
    "branch": lambda value, x, i: te.if_then_else(value > x[i], te.cos(value), value * x[i] + 0.4),
    "guarded read": lambda value, x, i: te.if_then_else(i > 0, te.sin(value * x[i - 1]) + 0.6, value * value),
}


def iterate_step(step, step_count, x, index):
    """Bind each step with `Let`, since `te.compute` itself traverses an expression as a tree."""
    variables = [tirx.Var(f"v{position}", "float64") for position in range(step_count + 1)]
    values = [x(index), *(step(variable, x, index) for variable in variables[:-1])]
    body = variables[-1]
    for variable, value in reversed(list(zip(variables, values, strict=True))):
        body = tirx.Let(variable, value, body)
    return body


def create_iteration(step, step_count, x):
    return te.compute(x.shape, lambda i: iterate_step(step, step_count, x, i))


def count_tree_nodes(expr):
    counts = {}
    for node in collect_nodes(expr):
        counts[get_node_id(node)] = 1 + sum(counts[get_node_id(operand)] for operand in get_operands(node))
    return counts[get_node_id(expr)]


@pytest.mark.parametrize("name", STEPS)
def test_gradient_of_shared_subexpressions_is_correct(name):
    x = create_placeholder(4)
    check_gradient(create_iteration(STEPS[name], 12, x), [x], order=1, low=0.2, high=0.9, build=False)


@pytest.mark.parametrize("name", STEPS)
def test_gradient_size_is_linear_in_the_step_count(name):
    x, head = create_placeholder(4), create_placeholder(4)
    small, large = (gradient(create_iteration(STEPS[name], count, x), x, head)[0] for count in (60, 120))
    assert count_tree_nodes(large.op.body[0]) < 3 * count_tree_nodes(small.op.body[0])


def test_second_order_of_a_max_over_shared_subexpressions():
    x, r = create_placeholder(4), te.reduce_axis((0, 3))
    y = te.compute((2,), lambda i: maximum(iterate_step(STEPS["newton"], 12, x, i + r), r))
    check_gradient(y, [x], low=0.2, high=0.9, build=False)


def test_merged_branches_contribute_exactly_zero_where_none_is_taken():
    x, head = create_placeholder(2), create_placeholder(2)

    def compute_element(i):
        root = te.sqrt(x[i])
        return sum(tirx.Select(x[i] > threshold, root, tirx.const(0, "float64")) for threshold in range(8))

    [dx] = gradient(te.compute((2,), compute_element), x, head)
    assert evaluate_tensors([dx], [x, head], [np.array([-1.0, 4.0]), np.ones(2)])[0].tolist() == [0, 1]


def test_compiled_gradient_of_a_newton_iteration():
    x, head, values = create_placeholder(9), create_placeholder(9), np.arange(1.0, 10.0)
    [dx] = gradient(create_iteration(STEPS["newton"], 40, x), x, head)
    np.testing.assert_allclose(tvmconv.build(dx, [x, head])(values, np.ones(9)), 0.5 / np.sqrt(values))


def test_expression_deeper_than_the_recursion_limit():
    x, head = create_placeholder(2), create_placeholder(2)
    [dx] = gradient(te.compute((2,), lambda i: sum(x[i] * k for k in range(1200))), x, head)
    assert evaluate_tensors([dx], [x, head], [np.ones(2)] * 2)[0].tolist() == [sum(range(1200))] * 2


def test_chain_of_300_stages():
    def add_stage(previous):
        return te.compute((2,), lambda i: previous[i] + x[i] * x[i])

    y = x = create_placeholder(2)
    for _ in range(300):
        y = add_stage(y)
    [dx] = gradient(y, x, head := create_placeholder(2))
    assert evaluate_tensors([dx], [x, head], [np.array([1.0, 2.0]), np.ones(2)])[0].tolist() == [601, 1201]


def test_error_abbreviates_a_large_expression():
    x = create_placeholder(2)
    y = te.compute((2,), lambda i: tirx.call_pure_extern("float64", "lgamma", iterate_step(STEPS["newton"], 40, x, i)))
    with pytest.raises(NotDifferentiableError, match=r"lgamma.*\.\.\.") as error:
        gradient(y, x)
    assert len(str(error.value)) < 10_000
