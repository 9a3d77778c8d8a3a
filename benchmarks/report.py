"""Formats benchmark results as lines, tables and JSON records."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table

from benchmarks.cases import Case
from benchmarks.comparison import BASELINE, OURS, is_peer
from benchmarks.layers import HEADLINE_FAMILIES

# The summary of one family, layout, pass and batch.
type Cell = dict[str, Any]


@dataclass(frozen=True)
class Result:
    case: Case
    times: dict[str, float]
    failures: dict[str, str]
    roofline_seconds: float

    @property
    def fastest_peer(self) -> str | None:
        return min(filter(is_peer, self.times), key=self.times.__getitem__, default=None)

    def get_speedup(self, name: str | None) -> float | None:
        """Return how many times faster tvmconv is than the library `name`."""
        return self.times[name] / self.times[OURS] if name in self.times and OURS in self.times else None

    def get_roofline_share(self, name: str | None) -> float | None:
        return self.roofline_seconds / self.times[name] if name in self.times else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self.case) | {
            "microseconds": {name: time * 1e6 for name, time in self.times.items()},
            "roofline_microseconds": self.roofline_seconds * 1e6,
            "fastest_peer": self.fastest_peer,
            "ratio": self.get_speedup(self.fastest_peer),
            "baseline_ratio": self.get_speedup(BASELINE),
            "share_of_roofline": self.get_roofline_share(OURS),
            "failures": self.failures,
        }

    def __str__(self) -> str:
        case = self.case
        ranking = sorted(self.times, key=lambda name: (name != OURS, is_peer(name), self.times[name]))
        notes = [f"{name} {self.times[name] * 1e6:.1f}" for name in ranking]
        notes += [f"{name} EXCEEDS THE ROOFLINE" for name in ranking if self.times[name] < self.roofline_seconds]
        notes += [
            f"{name} FAILED ({error if name == OURS else error[:40]})"
            for name, error in self.failures.items()
            if name == OURS or not error.startswith(NotImplementedError.__name__)
        ]
        speedup, share = (
            _format_ratio(self.get_speedup(self.fastest_peer)),
            _format_share(self.get_roofline_share(OURS)),
        )
        return (
            f"{speedup:>7} {share:>4}  {case.layer.family:9} {case.layout} {case.direction:7} n={case.batch} "
            f"{case.layer!s:42} {', '.join(notes)} [{case.layer.model}]"
        )


def _format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _compute_mean(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return geometric_mean(known_values) if known_values else None


def summarise_cells(results: list[Result]) -> list[Cell]:
    groups = defaultdict(list)
    for result in results:
        case = result.case
        groups[case.layer.family, case.layout, case.direction, case.batch].append(result)
    cells = []
    for key, group in groups.items():
        speedups = [result.get_speedup(result.fastest_peer) for result in group]
        baseline_speedups = [result.get_speedup(BASELINE) for result in group]
        summary = {
            "layers": len(group),
            "geometric_mean": _compute_mean(speedups),
            "minimum": min(filter(None, speedups), default=None),
            "baseline_geometric_mean": _compute_mean(baseline_speedups),
            "baseline_minimum": min(filter(None, baseline_speedups), default=None),
            "share_of_roofline": _compute_mean(result.get_roofline_share(OURS) for result in group),
            "peer_share_of_roofline": _compute_mean(result.get_roofline_share(result.fastest_peer) for result in group),
        }
        cells.append(dict(zip(("family", "layout", "direction", "batch"), key, strict=True)) | summary)
    return cells


def format_headline(cells: list[Cell], field: str) -> str:
    """Format the geometric mean of `field` over the cells of `HEADLINE_FAMILIES`."""
    values = [cell[field] for cell in cells if cell["family"] in HEADLINE_FAMILIES and cell[field]]
    return (
        f"Geometric mean of {len(values)} {', '.join(HEADLINE_FAMILIES)} cells: {_format_ratio(_compute_mean(values))}"
    )


def format_peer_cell(cell: Cell) -> str:
    return (
        f"{_format_ratio(cell['geometric_mean'])} (min {_format_ratio(cell['minimum'])}) "
        f"{_format_share(cell['share_of_roofline'])} / {_format_share(cell['peer_share_of_roofline'])}"
    )


def format_baseline_cell(cell: Cell) -> str:
    return f"{_format_ratio(cell['baseline_geometric_mean'])} (min {_format_ratio(cell['baseline_minimum'])})"


def create_table(cells: list[Cell], format_cell: Callable[[Cell], str]) -> Table:
    texts = {
        (f"{cell['family']} {cell['layout']}", f"{cell['direction']}, batch {cell['batch']}"): format_cell(cell)
        for cell in cells
    }
    columns = dict.fromkeys(column for _, column in texts)
    table = Table("", *columns, box=box.MARKDOWN)
    for row in sorted({row for row, _ in texts}):
        table.add_row(row, *(texts.get((row, column), "") for column in columns))
    return table
