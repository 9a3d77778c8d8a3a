"""TensorFlow's raw operators in a `tf.function`, which has more overhead per call but substitutes oneDNN's kernels."""

from functools import partial

from benchmarks.cases import Arrays, Case
from benchmarks.libraries import PreparedCall, require_support
from benchmarks.libraries.tensorflow import initialize_library, prepare_raw_operator, tf

__all__ = ["initialize_library", "prepare_call"]


def prepare_call(case: Case, data: Arrays, threads: int) -> PreparedCall:
    require_support(case.layout == "NHWC" or case.layer.family == "depthwise", "takes seconds per call in NCHW")
    operator, read = prepare_raw_operator(case, data)
    # As arguments, the tensors cannot be folded into a constant result.
    tensors = {name: value for name, value in operator.keywords.items() if tf.is_tensor(value)}
    graph = tf.function(lambda *values: operator(**dict(zip(tensors, values, strict=True))), autograph=False)
    return PreparedCall(partial(graph.get_concrete_function(*tensors.values()), *tensors.values()), read)
