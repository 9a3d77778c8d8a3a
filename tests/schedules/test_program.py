import itertools
import random

import numpy as np
import pytest
from expression_checks import assert_computes, create_array, create_program, get_templates
from tvm import te, tirx

import tvmconv
from tvmconv.schedules.memory_planner import Lifetime, plan_memory


def define_transposes(x, count):
    """Return `count` stages that cannot be fused, since each reads the previous one twice."""
    for _ in range(count):
        x = te.compute(x.shape, lambda n, i, j: 0.5 * (x[n, j, i] + x[n, i, j]) + 1)  # noqa: B023
    return x


def test_an_elementwise_chain_is_one_stage_and_a_long_one_is_split():
    x = y = te.placeholder((50,))
    for count in range(1, 1201):
        y = te.compute(x.shape, lambda i: y[i] + 1)  # noqa: B023
        if count == 30:
            assert get_templates(y, [x]) == ["elementwise"]
    assert 1 < len(get_templates(y, [x])) < 30
    assert_computes(y, [x], [np.zeros(50, "float32")], np.full(50, 1200))


def test_shared_subexpressions_are_emitted_once():
    x = te.placeholder((64,))

    def compute_root(i):
        root = x[i]
        for _ in range(18):
            root = 0.5 * (root + x[i] / root)
        return root

    values = np.linspace(1, 9, 64, dtype="float32")
    assert_computes(te.compute((64,), compute_root), [x], [values], np.sqrt(values))


def test_intermediates_with_a_symbolic_batch_share_the_arena():
    x = te.placeholder((tirx.Var("n", "int64"), 9, 9))
    y = define_transposes(x, 6)
    assert len(create_program(y, [x]).stages) == 6
    assert create_program(y, [x]).lower({}).script().count("TVMBackendAllocWorkspace") == 1
    for batch in 0, 1, 5:
        array = create_array(batch, 9, 9)
        assert_computes(y, [x], [array], (array + array.mT) / 2 + 6)


def test_each_stage_takes_its_own_config():
    x, w = te.placeholder((1, 12, 12, 8)), te.placeholder((3, 3, 1, 8))
    pooled, r = tvmconv.te.max_pool2d(tvmconv.te.conv2d(x, w), 2), te.reduce_axis((0, 8))
    program = create_program(te.compute((5, 5), lambda h, c: te.sum(pooled[0, h, c, r], r)), [x, w])
    assert [scheduler.template for scheduler in program.schedulers] == ["window", "window", "reduction"]
    assert program.primary_index == 1
    configs = [{}, {0: {"order": "channels", "band": 1, "rows": 1}}, {1: {"stage": True}}, {2: {"vectors": 1}}]
    assert len({program.lower(config).script() for config in configs}) == 4


def test_a_producer_is_not_inlined_where_it_would_be_computed_repeatedly():
    x = te.placeholder((40,))
    powers, r = te.compute((40,), lambda i: te.exp(x[i])), te.reduce_axis((0, 40))
    assert get_templates(te.compute((), lambda: te.sum(powers[r], r)), [x]) == ["reduction"]
    assert get_templates(te.compute((40, 40), lambda i, j: powers[j] + x[i]), [x]) == ["elementwise"] * 2


def test_a_chain_needs_two_buffers():
    assert plan_memory([Lifetime(4096, stage, stage + 1) for stage in range(30)]).segment_sizes == {(): 8192}


@pytest.mark.parametrize("seed", range(10))
def test_tensors_that_are_live_together_never_overlap(seed):
    rng = random.Random(seed)
    lifetimes = [Lifetime(rng.randrange(5000), n, n + rng.randrange(6), rng.choice("ab")) for n in range(60)]
    plan = plan_memory(lifetimes)
    for (a, a_offset), (b, b_offset) in itertools.combinations(zip(lifetimes, plan.offsets, strict=True), 2):
        assert a_offset + a.size <= plan.segment_sizes[a.factor_key]
        if a.factor_key == b.factor_key and b.first_stage <= a.last_stage:
            assert a_offset + a.size <= b_offset or b_offset + b.size <= a_offset
