"""A sliding window's geometry along one axis: its padding, its output count and the coordinates that it reads."""

from typing import Any, NamedTuple, Self

from tvmconv.arguments import INDEX_LIMIT, Pair

AXIS_NAMES = {"H": "height", "W": "width", "C": "channels"}


class Slide(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    @classmethod
    def create(
        cls, axis: str, size: int, taps: int, stride: int, dilation: int, padding: str | Pair, ceil_mode: bool = False
    ) -> Self:
        span = (taps - 1) * dilation + 1
        if isinstance(padding, str):
            total_padding = max((-(-size // stride) - 1) * stride + span - size, 0)
            floor_half, ceil_half = total_padding // 2, total_padding - total_padding // 2
            padding = {"VALID": (0, 0), "SAME": (floor_half, ceil_half), "SAME_LOWER": (ceil_half, floor_half)}[padding]
        before, after = padding
        padded = before + size + after
        outputs = (padded - span + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and outputs > 0 and (outputs - 1) * stride >= before + size:
            outputs -= 1
        if outputs < min(size, 1):
            raise ValueError(
                f"the filter or window ({taps} taps, dilation {dilation}) spans {span} along the {AXIS_NAMES[axis]}, "
                f"but the input has only {size}, with padding {padding}; it must fit in the padded input"
            )
        if max(padded, (outputs - 1) * stride + span) >= INDEX_LIMIT:
            raise ValueError(f"the input's {AXIS_NAMES[axis]}, {size} with padding {padding}, must be less than 2^31")
        return cls(size, taps, stride, dilation, before, after, outputs)

    def get_coordinate(self, output: Any, tap: Any) -> Any:
        """Return the input coordinate that a tap reads. The arguments may be ints or TVM expressions."""
        return output * self.stride + tap * self.dilation - self.before

    def reads_padding(self) -> bool:
        """Return whether any tap of any window lies outside the input."""
        return self.before > 0 or self.get_coordinate(self.outputs - 1, self.taps - 1) >= self.size

    def has_empty_window(self) -> bool:
        """Return whether any window reads only padding."""

        def is_empty(output: int) -> bool:
            tap = max(0, -(self.get_coordinate(output, 0) // self.dilation))
            return tap >= self.taps or self.get_coordinate(output, tap) >= self.size

        if self.outputs == 0:
            return False
        # An interior window is empty only if the dilation exceeds the input's size.
        leading_count = 1 if self.dilation <= self.size else min(self.outputs, self.size + 1)
        return is_empty(self.outputs - 1) or any(map(is_empty, range(leading_count)))
