"""Runs in the emulated Python: calls each pickled (case, data) once through LiteRT, between count.c's two markers."""

import os
import pickle
import sys
from pathlib import Path

from benchmarks.libraries import xnnpack
from benchmarks.libraries.networks import xnnpack as network_xnnpack
from benchmarks.network_case import NetworkCase

if __name__ == "__main__":
    for case, data in pickle.loads(Path(sys.argv[1]).read_bytes()):
        library = network_xnnpack if isinstance(case, NetworkCase) else xnnpack
        run = library.prepare_call(case, data, threads=1).run
        run()  # The first call packs the weights and builds the table of input pointers.
        os.getppid()
        run()
        os.getppid()
