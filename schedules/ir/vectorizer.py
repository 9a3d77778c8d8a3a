"""Evaluates the scalar expressions of a te stage on vectors that the caller supplies."""

from collections import Counter
from collections.abc import Callable, Sequence

from tvm import tirx

from .builder import Builder
from .expressions import Expr, collect_nodes, find_expression_index, get_node_id, get_operands, is_read
from .operations import Operation, create_operation, to_register_constant


class ExpressionVectorizer:
    """Expressions whose variables and tensor reads, the `leaves`, are supplied later as scalars or vectors."""

    def __init__(self, expressions: Sequence[Expr]) -> None:
        self.leaves: list[Expr] = []
        nodes = collect_nodes(expressions, into_reads=False)
        indices = {get_node_id(node): index for index, node in enumerate(nodes)}
        # For each node: its index in `leaves`, a constant, or an operation and the indices of its operands.
        self._steps: list[int | Expr | tuple[Operation, list[int]]] = []
        self._roots = [indices[get_node_id(expression)] for expression in expressions]
        self._use_counts = Counter(self._roots)
        for node in nodes:
            if isinstance(node, tirx.Var) or is_read(node):
                if (leaf_index := find_expression_index(node, self.leaves)) is None:
                    leaf_index = len(self.leaves)
                    self.leaves.append(node)
                self._steps.append(leaf_index)
            elif operands := [indices[get_node_id(operand)] for operand in get_operands(node)]:
                self._steps.append((create_operation(node), operands))
                self._use_counts.update(operands)
            else:
                self._steps.append(to_register_constant(node))

    def emit(self, builder: Builder, get_leaf: Callable[[int], Expr]) -> list[Expr]:
        """Return the value of each expression. `get_leaf` takes an index into `leaves`."""
        values: list[Expr] = []
        for index, step in enumerate(self._steps):
            if isinstance(step, tuple):
                value = step[0](builder, [values[operand] for operand in step[1]])
                values.append(builder.bind_value(value) if self._use_counts[index] > 1 else value)
            else:
                values.append(get_leaf(step) if isinstance(step, int) else step)
        return [values[root] for root in self._roots]
