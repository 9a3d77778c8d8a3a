"""The properties of a sliding-window stage that do not depend on the knobs."""

from dataclasses import dataclass, replace
from functools import cached_property

from ..analysis.geometry import Axis, Geometry
from ..analysis.guarded_terms import remove_widening
from ..analysis.patterns import Window
from ..analysis.reducers import is_float_sum
from ..analysis.stage import Relaxation, Stage
from ..ir.expressions import collect_nodes, find_expression_index, get_scalar_dtype, is_read
from ..ir.machine import Machine
from ..microkernels.epilogue import Epilogue
from ..microkernels.window_tile_plan import TileKind
from ..microkernels.winograd_tiles import supports_winograd

# A float32 sum with more terms than this is accumulated in blocks. Common convolutions are below their limit.
MAX_FLOAT32_PRODUCTS, MAX_FLOAT32_TERMS = 8192, 1024


@dataclass(frozen=True, eq=False)
class WindowStage:
    window: Window
    machine: Machine
    epilogue: Epilogue
    # The window's geometry, with its pixels in one row where that is possible.
    geometry: Geometry
    # That of each output, or 0 if its pixels are contiguous.
    output_pitches: tuple[int, ...]
    has_constant_filter: bool
    relaxations: Relaxation

    @staticmethod
    def create(stage: Stage, window: Window, machine: Machine) -> WindowStage | None:
        """Return None if a tensor has gaps that the template cannot address."""
        input_pitches = {stage.pitches.get(read.args[0], 0) for read in window.images}
        output_pitches = tuple(stage.pitches.get(tensor, 0) for tensor in stage.outputs)
        if not any((*input_pitches, *output_pitches)):
            window = _convert_inputs_to_taps(window)
        elif len(input_pitches) > 1 or not window.geometry.channels_last:
            return None
        if window.filter is not None and window.filter in stage.pitches:
            return None
        geometry = replace(window.geometry, input_pitch=max(input_pitches), output_pitch=max(output_pitches))
        epilogue = Epilogue(stage, geometry.channels_last)
        nodes = collect_nodes(window.terms, into_reads=False)
        uses_coordinates = any(find_expression_index(node, window.axis_variables) is not None for node in nodes)
        has_contiguous_rows = all(strides[1] == strides[2] * geometry.columns.outputs for _, strides in epilogue.reads)
        if has_contiguous_rows and not uses_coordinates and not epilogue.uses_coordinates:
            geometry = geometry.flatten_pixels()
        is_constant = window.filter is not None and window.filter in stage.constants and not geometry.is_half
        return WindowStage(window, machine, epilogue, geometry, output_pitches, is_constant, stage.relaxations)

    @cached_property
    def kind(self) -> TileKind:
        window = self.window
        is_sum_of_inputs = is_float_sum(window.reducer) and is_read(remove_widening(window.terms[0]))
        return "sum" if is_sum_of_inputs and len(window.terms) == self.geometry.group_inputs == 1 else window.kind

    @cached_property
    def is_long_sum(self) -> bool:
        window, (rows, columns) = self.window, self.geometry.axes
        if not is_float_sum(window.reducer) or {get_scalar_dtype(term) for term in window.terms} == {"float64"}:
            return False
        term_count = rows.max_live_taps * columns.max_live_taps * self.geometry.group_inputs
        return term_count > (MAX_FLOAT32_PRODUCTS if self.kind == "product" else MAX_FLOAT32_TERMS)

    @property
    def can_scatter(self) -> bool:
        return self.window.selection is not None and self.epilogue.is_rounding_only

    @property
    def can_scatter_in_place(self) -> bool:
        selection, is_exact = self.window.selection, self.epilogue.outputs[0].dtype == self.geometry.dtype
        has_positions = selection is not None and selection.by_position and Relaxation.VALID_KEYS in self.relaxations
        return self.can_scatter and has_positions and is_exact and not self.is_long_sum

    @property
    def winograd_sizes(self) -> tuple[int, ...]:
        if self.kind != "product" or self.is_long_sum or not supports_winograd(self.geometry):
            return ()
        return (2, 4) if Relaxation.NONLOCAL_ROUNDING in self.relaxations else (2,)

    @property
    def can_separate(self) -> bool:
        return self.kind in ("maximum", "sum") and min(self.geometry.rows.taps, self.geometry.columns.taps) > 1


def _convert_inputs_to_taps(window: Window) -> Window:
    """An NCHW pool whose windows tile the width also matches NHWC, with a group for each window. Return it as NCHW."""
    geometry, inputs = window.geometry, window.geometry.group_inputs
    is_pool = window.filter is None and geometry.group_outputs == 1
    if not (is_pool and geometry.channels_last and inputs > 1 and geometry.rows.is_pointwise):
        return window
    columns = Axis(geometry.input_channels, geometry.groups, taps=inputs, stride=inputs)
    batch, channel, row, column = window.axis_variables
    return replace(
        window,
        geometry=Geometry(
            geometry.columns, columns, geometry.rows.outputs, 1, 1, False, geometry.dtype, geometry.stored_dtype
        ),
        axis_variables=(batch, row, column, channel),
        tap_variables=(*window.tap_variables[1:], None),
    )
