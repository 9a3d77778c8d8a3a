"""The cost of a layer's first call with an empty cache, and of a cached call on a tiny input.

python -m benchmarks.calls [LAYERS.csv] [--every N]
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tvmconv
from benchmarks.cases import Case
from benchmarks.layers import read_csv
from benchmarks.workloads import create_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="?", type=Path, default=Path(__file__).with_name("networks.csv"))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth layer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TVMCONV_CACHE_DIR=cache, TVMCONV_TUNING_LOG="none")
        seconds = {}
        for layer in read_csv(options.layers)[:: options.every]:
            for layout in ("NHWC", "NCHW"):
                start = time.perf_counter()
                tvmconv.build(create_workload(Case(layer, "forward", layout, 1)))
                seconds[f"{layer} {layout}"] = time.perf_counter() - start
        slowest = max(seconds, key=seconds.__getitem__)
        median = statistics.median(seconds.values())
        print(f"{len(seconds)} compiles: median {median:.2f} s, slowest {seconds[slowest]:.2f} s ({slowest})")

        x, w = np.ones((1, 4, 4, 8), "float32"), np.ones((3, 3, 8, 1), "float32")
        for name, call in {
            "depthwise_conv2d": lambda: tvmconv.depthwise_conv2d(x, w, padding="SAME"),
            "max_pool2d": lambda: tvmconv.max_pool2d(x, 2),
        }.items():
            print(f"cached {name} of 4x4x8: {min(timeit.repeat(call, number=10_000, repeat=7)) * 100:.1f} us")


if __name__ == "__main__":
    main()
