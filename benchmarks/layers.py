"""The shapes of layers, and the CSV files that list them."""

import csv
from dataclasses import dataclass
from pathlib import Path

Sides = tuple[tuple[int, int], ...]
# The families that the headline figure averages over.
HEADLINE_FAMILIES = ("depthwise", "grouped", "maxpool")


@dataclass(frozen=True)
class Layer:
    """A row of a layers file. `pt, pb, pl, pr` pad the top, bottom, left and right."""

    model: str
    family: str
    h: int
    w: int
    cin: int
    cout: int
    groups: int
    kh: int
    kw: int
    sh: int
    sw: int
    dh: int
    dw: int
    pt: int
    pb: int
    pl: int
    pr: int
    ceil_mode: int = 0
    count_include_pad: int = 1

    @property
    def is_pool(self) -> bool:
        return self.family in ("maxpool", "avgpool")

    @property
    def averages_padding(self) -> bool:
        """Whether this is an average pool whose divisor includes padding that some window reads."""
        return self.family == "avgpool" and bool(self.count_include_pad) and any(map(any, self.padding))

    @property
    def channel_window(self) -> int:
        """A pool with fewer outputs than inputs pools over channels."""
        return self.cin // self.cout if self.is_pool else 1

    @property
    def window(self) -> tuple[int, int]:
        return self.kh, self.kw

    @property
    def stride(self) -> tuple[int, int]:
        return self.sh, self.sw

    @property
    def dilation(self) -> tuple[int, int]:
        return self.dh, self.dw

    @property
    def padding(self) -> Sides:
        return (self.pt, self.pb), (self.pl, self.pr)

    @property
    def output_size(self) -> tuple[int, int]:
        return len(self.get_window_positions(0)), len(self.get_window_positions(1))

    def get_window_positions(self, axis: int) -> list[range]:
        """Return the input positions of the window of each output row (axis 0) or column (axis 1), with padding."""
        size, (before, after) = (self.h, self.w)[axis], self.padding[axis]
        stride, dilation = self.stride[axis], self.dilation[axis]
        span = (self.window[axis] - 1) * dilation + 1
        end = size + after - span + 1
        if self.ceil_mode:
            end = min(end + stride - 1, size)
        return [range(start, start + span, dilation) for start in range(-before, end, stride)]

    @property
    def read_padding(self) -> Sides:
        """The padding that windows read. It gives the same result with no `ceil_mode`."""
        return tuple(
            (self.padding[axis][0], max(self.get_window_positions(axis)[-1][-1] + 1 - size, 0))
            for axis, size in enumerate((self.h, self.w))
        )

    @property
    def named_padding(self) -> str | None:
        """TensorFlow's name for the padding, where it has one."""
        if self.read_padding == ((0, 0), (0, 0)):
            return "VALID"
        is_centred = all(after - before in (0, 1) for before, after in self.read_padding)
        return "SAME" if is_centred and self.output_size == (-(-self.h // self.sh), -(-self.w // self.sw)) else None

    def __str__(self) -> str:
        words = [f"{self.h}x{self.w}x{self.cin}"]
        words += [f"to {self.cout}"] * (self.cout != self.cin)
        words += [f"g{self.groups}"] * (self.family == "grouped")
        words += [f"k{self.kh}x{self.kw}"]
        words += [f"s{self.sh}x{self.sw}"] * (self.stride != (1, 1))
        words += [f"d{self.dh}x{self.dw}"] * (self.dilation != (1, 1))
        words += [f"p{self.pt},{self.pb},{self.pl},{self.pr}"]
        return " ".join(words + ["excluded"] * (not self.count_include_pad))


def read_csv(path: Path) -> list[Layer]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [
            Layer(row.pop("model"), row.pop("family"), **{key: int(value) for key, value in row.items() if value})
            for row in csv.DictReader(file)
        ]
