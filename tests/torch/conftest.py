import pytest

pytest.importorskip("torch")

from torch_setup import kernel_calls, seed_and_use_one_thread  # noqa: F401
