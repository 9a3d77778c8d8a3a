"""The memory of a result is reused once it is unreachable, and never before."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmconv
from tvmconv.calling import results
from tvmconv.workloads import Operand


def create_allocator(element_count=10_000):
    allocate = results.create_allocator(Operand("y", (element_count,), "int32"))
    return lambda: allocate()[0]


@pytest.mark.parametrize("offset", [0, 16])
def test_allocate_aligned(offset):
    array = results.allocate_aligned((3, 5), "float32", offset)
    assert (array.shape, array.dtype, array.ctypes.data % 64) == ((3, 5), "float32", offset)
    assert array.flags.carray


@pytest.mark.parametrize("element_count", [1, 100, 4096, 4097])
def test_live_results_never_share_memory(element_count):
    allocate = create_allocator(element_count)
    arrays = [allocate() for _ in range(100)]
    for index, array in enumerate(arrays):
        array[...] = index
    for index, array in enumerate(arrays):
        assert (array == index).all() and array.flags.carray and array.ctypes.data % 64 == 0


REFERENCES = {
    "array": lambda y: y,
    "view of a view": lambda y: y[0][3:],
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
    "base": lambda y: np.frombuffer(y.base, y.dtype),
    "weak reference": lambda y: weakref.ref(y)(),
}


@pytest.mark.parametrize("create_reference", REFERENCES.values(), ids=REFERENCES)
def test_a_reachable_result_is_never_overwritten(create_reference):
    x = np.random.default_rng(0).random((1, 40, 40, 16), "float32")
    reference = create_reference(tvmconv.max_pool2d(x, 2))
    expected = np.array(reference)
    for scale in range(2, 8):
        tvmconv.max_pool2d(x * scale, 2)
    np.testing.assert_array_equal(reference, expected)


def test_a_tracer_that_retains_frames_and_locals_does_not_cause_reuse():
    allocate, snapshots = create_allocator(), []

    def trace(frame, *_):
        snapshots.append((frame, dict(frame.f_locals)))
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    first = allocate()
    sys.settrace(previous_trace)
    while snapshots:
        snapshots.pop()
        assert not np.shares_memory(first, allocate())


def test_a_result_that_a_finalizer_resurrects_is_not_reused():
    allocate, resurrected = create_allocator(), []

    class Cycle:
        def __del__(self):
            resurrected.append(self.array)

    cycle = Cycle()
    cycle.array, cycle.cycle = allocate(), cycle
    del cycle
    gc.collect()
    assert not np.shares_memory(resurrected[0], allocate())


def test_unreachable_results_are_reused_without_a_garbage_collection(monkeypatch):
    allocate = create_allocator()
    latest, previous = allocate(), allocate()
    del previous
    monkeypatch.setattr(results, "allocate_aligned", pytest.fail)
    for _ in range(5):
        address = latest.ctypes.data
        latest = allocate()
        assert latest.ctypes.data != address


def test_a_result_owns_its_memory_after_eviction_and_frees_it(monkeypatch):
    allocate, memory = create_allocator(), [results.allocate_aligned((10_000,), "int32")]
    memory_reference = weakref.ref(memory[0])
    with monkeypatch.context() as patch:
        patch.setattr(results, "allocate_aligned", lambda *_: memory.pop())
        first = allocate()
    others = [allocate() for _ in range(5)]
    assert memory_reference() is not None
    del first, others
    assert memory_reference() is None


def test_threads_never_receive_the_same_memory():
    allocators = create_allocator(), create_allocator()

    def fill_and_check(value):
        for step in range(1000):
            array = allocators[step % 7 == 0]()
            array.fill(value)
            assert (array == value).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(fill_and_check, range(4)))
    finally:
        sys.setswitchinterval(interval)
