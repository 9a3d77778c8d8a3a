"""Seeded generators of tensor expressions.

Every value is a small integer, so that a kernel's result is exact in any order of summation and in any float dtype.
"""

import math
import operator

from tvm import te, tirx, topi

from tvmconv.autodiff import gradient, maximum, winner

BATCH, BATCH_SIZE = tirx.Var("n", "int64"), 3
DTYPES = ["float32"] * 6 + ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool"]
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
MAX_ELEMENT_COUNT = 6000


def get_concrete_shape(shape):
    return tuple(BATCH_SIZE if extent is BATCH or BATCH.same_as(extent) else int(extent) for extent in shape)


def convert(value, dtype):
    """Go through int32, since the conversion of a negative float to an unsigned integer is undefined."""
    value = tirx.const(value, "int32") if isinstance(value, int) else value
    if dtype == "bool":
        return value.astype("int32") > 0
    return (value if "float" in dtype else value.astype("int32")).astype(dtype)


def create_reducer(combine, identity):
    return te.comm_reducer(lambda a, b: combine(a, b), lambda dtype: tirx.const(identity, dtype))


class ExpressionGenerator:
    """`inputs` collects the placeholders of the tensors that the `create_` methods return."""

    def __init__(self, rng):
        self.rng, self.inputs = rng, []

    def create_input(self, shape, dtype=None):
        self.inputs.append(te.placeholder(tuple(shape), dtype or self.rng.choice(DTYPES), f"input{len(self.inputs)}"))
        return self.inputs[-1]

    def create_graph(self):
        """Return the outputs of a graph of several stages, each of which reads a recent one."""
        rng = self.rng
        shape = [rng.choice(EXTENTS if axis < 2 else EXTENTS[:5]) for axis in range(rng.randint(1, 4))][::-1]
        tensors = [self.create_input([rng.choice([shape[0], shape[0], BATCH]), *shape[1:]])]
        factories = [self.create_elementwise, self.create_reduction] * 2
        factories += [self.create_transpose, self.create_reshape, self.create_concatenation, self.create_padded_slice]
        factories += [self.create_gather, self.create_matmul]
        for _ in range(rng.randint(1, 5)):
            source = rng.choice(tensors[-2:] + tensors[-1:] * 2)
            is_resizable = source.ndim and math.prod(get_concrete_shape(source.shape)) <= MAX_ELEMENT_COUNT
            tensors.append(rng.choice(factories)(source) if is_resizable else self.create_elementwise(source))
            if rng.random() < 0.2:
                tensors.append(self.create_elementwise(tensors[-1], tensors))
        return [*rng.sample(tensors[1:-1], min(len(tensors) - 2, rng.choice([0, 0, 1]))), tensors[-1]]

    def read_operand(self, tensor, indices, dtype):
        """Clamp a computed value, which keeps products and sums exact."""
        value = tensor(*indices)
        if isinstance(tensor.op, te.ComputeOp) and str(tensor.dtype) != "bool":
            value = te.max(
                te.min(value, tirx.const(9, value.ty.dtype)),
                convert(-9 * (str(tensor.dtype) != "uint8"), str(tensor.dtype)),
            )
        return convert(value, dtype)

    def combine_values(self, a, b):
        if str(a.ty.dtype) == "bool":
            return self.rng.choice([tirx.And, tirx.Or, tirx.EQ, lambda a, _: tirx.Not(a)])(a, b)
        variable = tirx.Var("v", a.ty)
        operations = [operator.add, operator.sub, operator.mul, te.max, te.min]
        operations += [lambda a, b: tirx.Select(a > b, a + b, b), lambda a, b: te.if_then_else(a <= b, a * b, a)]
        operations += [lambda a, b: tirx.Let(variable, a - b, variable + variable)]
        if "int" in str(a.ty.dtype):
            operations += [operator.xor, lambda a, b: te.if_then_else(b > 0, a // b, a % 3)]
        return self.rng.choice(operations)(a, b)

    def create_elementwise(self, x, candidates=()):
        """Combine `x` with a broadcast input, a coordinate, or one of `candidates`."""
        rng, dtype, result_dtype = self.rng, self.rng.choice(DTYPES), self.rng.choice(DTYPES)
        axes = [axis for axis in range(x.ndim) if rng.random() < 0.6]
        if others := [tensor for tensor in candidates if str(tensor.shape) == str(x.shape)]:
            other, axes = rng.choice(others), range(x.ndim)
        else:
            other = self.create_input([x.shape[axis] for axis in axes])

        def compute_element(*index):
            operand = self.read_operand(other, [index[axis] for axis in axes], dtype)
            if index and rng.random() < 0.2:
                operand = self.combine_values(operand, convert(rng.choice(index) % 5, dtype))
            return convert(self.combine_values(self.read_operand(x, index, dtype), operand), result_dtype)

        return te.compute(x.shape, compute_element, "elementwise")

    def create_transpose(self, x):
        return topi.transpose(x, self.rng.sample(range(x.ndim), x.ndim))

    def create_reshape(self, x):
        count = max((axis + 1 for axis, extent in enumerate(x.shape) if BATCH.same_as(extent)), default=0)
        size = math.prod(map(int, x.shape[count:]))
        factor = self.rng.choice([factor for factor in range(1, size + 1) if size % factor == 0])
        return topi.reshape(x, [*x.shape[:count], *self.rng.choice([[size], [factor, size // factor]])])

    def choose_static_axis(self, x):
        """Return `x`, with a new last axis if all of its axes are symbolic, and an axis of a constant extent."""
        axes = [axis for axis, extent in enumerate(x.shape) if isinstance(extent, tirx.IntImm)]
        return (x, self.rng.choice(axes)) if axes else (topi.expand_dims(x, x.ndim), x.ndim)

    def create_concatenation(self, x):
        x, axis = self.choose_static_axis(x)
        other = self.create_input(replace_item(x.shape, axis, self.rng.choice(EXTENTS[:8])), str(x.dtype))
        return topi.concatenate(self.rng.choice([[x, other], [other, x, x]]), axis)

    def create_padded_slice(self, x):
        x, axis = self.choose_static_axis(x)
        step, extent = self.rng.choice([1, 1, 2, 3, -1]), int(x.shape[axis])
        start = self.rng.randint(-3, 2) + extent * (step < 0)

        def compute_element(*index):
            position = index[axis] * step + start
            is_inside = te.all(position >= 0, position < extent)
            return te.if_then_else(is_inside, x(*replace_item(index, axis, position)), convert(2, str(x.dtype)))

        shape = replace_item(x.shape, axis, extent // abs(step) + self.rng.randint(1, 4))
        return te.compute(shape, compute_element, "padded")

    def create_gather(self, x):
        x, axis = self.choose_static_axis(x)
        indices = self.create_input([self.rng.choice(EXTENTS)], self.rng.choice(["int32", "int64", "int8"]))

        def compute_element(*index):
            position = indices(index[axis]).astype("int32")
            if self.rng.random() < 0.5:
                return x(*replace_item(index, axis, position * 5 % x.shape[axis]))
            is_inside = te.all(position >= 0, position < x.shape[axis])
            return te.if_then_else(is_inside, x(*replace_item(index, axis, position)), convert(1, str(x.dtype)))

        return te.compute(replace_item(x.shape, axis, indices.shape[0]), compute_element, "gathered")

    def choose_reducer(self, dtype):
        if dtype == "bool":
            return self.rng.choice([create_reducer(tirx.Or, False), create_reducer(tirx.And, True)])
        reducers = [te.sum, te.sum, te.sum, te.max, te.min, maximum, create_reducer(te.max, 1)]
        return self.rng.choice([*reducers, create_reducer(operator.add, 5), create_reducer(lambda a, b: b, 0)])

    def create_reduction(self, x):
        rng, dtype = self.rng, self.rng.choice(DTYPES)
        reduced = rng.sample(range(x.ndim), rng.randint(1, min(x.ndim, 2)))
        kept = [axis for axis in range(x.ndim) if axis not in reduced]
        is_argmax = dtype != "bool" and rng.random() < 0.15

        def compute_element(*index):
            taps = [te.reduce_axis((0, x.shape[axis])) for axis in reduced]
            options = {}
            if not is_argmax and index and rng.random() < 0.2:
                stop = te.min(index[-1].astype("int64") + 1, x.shape[reduced[0]].astype("int64"))
                taps[0] = te.reduce_axis((tirx.const(rng.randint(0, 1), "int64"), stop))
            if rng.random() < 0.2:
                options["where"] = (taps[-1] + sum(index)) % 3 != 1
            if not is_argmax and rng.random() < 0.1:
                options["init"] = tirx.const(1, dtype)
            positions = dict(zip([*kept, *reduced], [*index, *taps], strict=True))
            term = self.read_operand(x, [positions[axis] for axis in range(x.ndim)], dtype)
            return (maximum if is_argmax else self.choose_reducer(dtype))(term, taps, **options)

        result = te.compute([x.shape[axis] for axis in kept], compute_element, "reduced")
        return winner(result) if is_argmax else result

    def create_matmul(self, x):
        rng, dtype = self.rng, self.rng.choice(["float32"] * 4 + ["float64", "float16", "int32"])
        axis, column_count, is_transposed = rng.randrange(x.ndim), rng.choice(EXTENTS), rng.random() < 0.5
        shape = [x.shape[axis], column_count][:: -1 if is_transposed else 1]
        weights, k = self.create_input(shape, rng.choice([dtype, dtype, None])), te.reduce_axis((0, x.shape[axis]))
        rows = (
            te.compute(x.shape, lambda *index: self.read_operand(x, index, dtype), "rows")
            if x not in self.inputs
            else x
        )

        def compute_element(*index):
            weight = weights(*[k, index[-1]][:: -1 if is_transposed else 1])
            return te.sum(convert(rows(*index[:axis], k, *index[axis:-1]), dtype) * convert(weight, dtype), k)

        return te.compute([*x.shape[:axis], *x.shape[axis + 1 :], column_count], compute_element, "matmul")

    def create_window(self, is_convolution=False):
        """Return the outputs of a sliding window, to which each of several mutations applies with a low probability."""
        rng, dtype, is_channels_last = self.rng, self.rng.choice(DTYPES), self.rng.random() < 0.5
        dtype = rng.choice(["float32", "float32", "float64"]) if is_convolution else dtype
        is_product = is_convolution or (dtype != "bool" and rng.random() < 0.4)
        groups, group_outputs = rng.choice([1, 2, 3, 8, 17]), rng.choice([1, 1, 2, 3])
        group_inputs = rng.choice([1, 2, 3] if is_product else [1, 1, 1, 2])
        batch, sizes = rng.choice([1, 2, BATCH]), [rng.choice(EXTENTS[:8]), rng.choice(EXTENTS)]

        def to_layout(n, h, w, c):
            return (n, h, w, c) if is_channels_last else (n, c, h, w)

        image = self.create_input(to_layout(batch, *sizes, groups * group_inputs), rng.choice([dtype] * 4 + [None]))
        tap_counts = [rng.choice([1, 2, 3, 3, 4]), rng.choice([1, 2, 3, 3, 5]), group_inputs]
        weights = self.create_input([*tap_counts, groups * group_outputs], dtype) if is_product else None
        reducer = te.sum if is_convolution or (is_product and not self.should_mutate()) else self.choose_reducer(dtype)
        taps = [te.reduce_axis((0, count)) for count in tap_counts]

        def compute_element(*index):
            n, *outputs, c = index if is_channels_last else (index[0], *index[2:], index[1])
            positions, guards = zip(*map(self.create_window_axis, outputs, taps, sizes, strict=False), strict=True)
            channel = c // group_outputs * group_inputs + taps[2]
            if self.should_mutate():
                channel = (channel + 1) % (groups * group_inputs)
            guard = te.all(*guards, *[c != 1] * self.should_mutate())
            term = convert(image(*to_layout(n, *positions, channel)), dtype)
            if not is_product and rng.random() < 0.3:
                term = self.combine_values(term, convert(rng.choice([*index, *taps]) % 4, dtype))
            weight = (
                weights(*taps[:2], group_inputs - 1 - taps[2] if self.should_mutate() else taps[2], c)
                if is_product
                else None
            )
            axes = rng.sample(taps, 3) if self.should_mutate() else taps
            if rng.random() < 0.2:
                return reducer(term * weight if is_product else term, axes, where=guard)
            fill = convert(1, dtype) if self.should_mutate() else reducer(term, axes).combiner.identity_element[0]
            if is_product and reducer is te.sum and rng.random() < 0.5:
                return reducer(te.if_then_else(guard, term, fill) * weight, axes)
            return reducer(te.if_then_else(guard, term * weight if is_product else term, fill), axes)

        shape = to_layout(batch, rng.choice(EXTENTS[:8]), rng.choice(EXTENTS), groups * group_outputs)
        result = te.compute(shape, compute_element, "window")
        return [self.create_elementwise(result) if rng.random() < 0.4 and not is_convolution else result]

    def create_convolution_gradient(self):
        """Return the gradient of a convolution, or of a near miss, with respect to its image or its weights."""
        [output] = self.create_window(is_convolution=True)
        variable = self.rng.choice([tensor for tensor in self.inputs if "float" in str(tensor.dtype)])
        return gradient(output, variable, self.create_input(output.shape, str(output.dtype)))

    def create_window_axis(self, output, tap, size):
        """Return the input position for `output` and `tap`, and its guard."""
        rng = self.rng
        numerator = output * rng.choice([1, 1, 2, 3]) + tap * rng.choice([1, 1, 2, -1]) + rng.randint(-3, 2)
        divisor = rng.choice([1, 1, 1, 2, 3])
        position = numerator // divisor
        guards = [position >= int(self.should_mutate()), position < size - self.should_mutate()]
        if not self.should_mutate():
            guards.append(numerator % divisor == 0)
        if self.should_mutate():
            guards.append(rng.choice([output != 2, (output - 3) * (tap - 1) != 1, tap <= output, output % 4 < 3]))
        return position, te.all(*guards)

    def should_mutate(self):
        return self.rng.random() < 0.04


def replace_item(items, index, value):
    return [*items[:index], value, *items[index + 1 :]]
