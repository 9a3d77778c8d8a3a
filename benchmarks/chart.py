"""Draws the docs' charts from the --json file of the scoreboard or of the network benchmark."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from benchmarks.comparison import OURS

FAMILIES = {"depthwise": "Depthwise", "grouped": "Grouped", "maxpool": "Max-pool"}
PASSES = {
    ("forward", 1): "forward, batch 1",
    ("forward", 8): "forward, batch 8",
    ("input", 8): "input gradient",
    ("filter", 8): "filter gradient",
}
COLOURS = {"NHWC": "#1f5fa8", "NCHW": "#e8923a"}
LIBRARIES = {
    OURS: ("tvmconv", "#1f5fa8"),
    "onnxruntime": ("ONNX Runtime", "#e8923a"),
    "openvino": ("OpenVINO", "#9a9a9a"),
    "xnnpack": ("XNNPACK", "#5aa469"),
}


def draw_networks(models: list[dict[str, Any]]) -> Figure:
    figure, panel = plt.subplots(figsize=(10, 1 + 0.42 * len(models)), layout="constrained")
    for offset, (library, (label, colour)) in enumerate(LIBRARIES.items()):
        shares = [model["peak_shares"].get(library, 0) for model in models]
        bars = panel.barh(np.arange(len(models)) + (offset - 1.5) * 0.21, shares, 0.2, color=colour, label=label)
        if library == OURS:
            panel.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
    panel.set_yticks(range(len(models)), [Path(model["model"]).stem for model in models])
    panel.xaxis.set_major_formatter("{x:.0%}")
    panel.invert_yaxis()
    panel.margins(y=0.01)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle("The direct sum's multiply-adds per second, as a share of the peak")
    return figure


def draw_cells(cells: list[dict[str, Any]]) -> Figure:
    speedups = {
        (cell["family"], (cell["direction"], cell["batch"]), cell["layout"]): cell["geometric_mean"]
        for cell in cells
        if cell["family"] in FAMILIES
    }

    figure, panels = plt.subplots(1, len(FAMILIES), figsize=(10, 3.1), sharey=True, layout="constrained")
    for panel, (family, title) in zip(panels, FAMILIES.items(), strict=True):
        for offset, (layout, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            values = [speedups[key] for pass_key in PASSES if (key := (family, pass_key, layout)) in speedups]
            bars = panel.barh(np.arange(len(values)) + offset, values, 0.38, color=colour, label=layout)
            panel.bar_label(bars, fmt="{:.1f}x", padding=3)
        panel.axvline(1, color="black", linewidth=1, linestyle="--", label="fastest peer")
        panel.set_title(title, loc="left")
        panel.set(xlim=(0, 1.15 * max(speedups.values())), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(PASSES)), PASSES.values())
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right", frameon=False)
    figure.suptitle("Speed against the fastest peer of each layer (geometric mean, untuned)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    figure = draw_cells(results["cells"]) if "cells" in results else draw_networks(results["models"])
    figure.savefig(options.image, dpi=130)


if __name__ == "__main__":
    main()
