"""`python -m benchmarks.libraries.networks FILE` makes the call pickled in FILE, and stores the result there."""

import importlib
import pickle
import sys
from pathlib import Path

path = Path(sys.argv[1])
name, threads, function, arguments = pickle.loads(path.read_bytes())
module = importlib.import_module(f"{__package__}.{name}")
module.initialize_library(threads)
path.write_bytes(pickle.dumps(getattr(module, function)(*arguments)))
