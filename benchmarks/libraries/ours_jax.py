"""`tvmconv.jax`'s forward functions under `jit`, on arrays of JAX's own. A call waits for its result."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import tvmconv.jax
from benchmarks.cases import Arrays, Case, get_keywords
from benchmarks.libraries import PreparedCall, ours
from benchmarks.libraries.ours_kernel import create_operands

initialize_library = ours.initialize_library


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    function: Callable[..., jax.Array] = tvmconv.jax.max_pool2d if case.layer.is_pool else tvmconv.jax.conv2d
    compiled, arrays = jax.jit(partial(function, **get_keywords(case))), jax.device_put(create_operands(case, data))
    return PreparedCall(lambda: compiled(*arrays).block_until_ready(), np.asarray)
