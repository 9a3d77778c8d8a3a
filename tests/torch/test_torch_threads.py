"""Kernels run on PyTorch's thread pool, in DataLoader workers too."""

import subprocess
import sys

import pytest

SCRIPT = """
import functools, os, {imports}


def convolve(x, w, batch):
    return tvmconv.torch.conv2d(x, w, groups=32)


if __name__ == "__main__":
    torch.set_num_threads(3)
    x, w = torch.randn(4, 32, 56, 56), torch.randn(32, 1, 3, 3)
    expected = torch.nn.functional.conv2d(x, w, groups=32)
    convolve(x, w, None)
    torch.set_num_threads(5)
    threads_before = set(os.listdir("/proc/self/task"))
    convolve(x, w, None)
    threads_after = set(os.listdir("/proc/self/task"))
    assert len(threads_after - threads_before) == 2
    x.relu()  # PyTorch reuses the same 5 threads.
    assert set(os.listdir("/proc/self/task")) == threads_after
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        collate_fn=functools.partial(convolve, x, w),
        multiprocessing_context={start_method!r},
        timeout=120,
    )
    torch.testing.assert_close(list(loader), [expected] * 2)
"""


@pytest.mark.parametrize(
    ("imports", "start_method"), [("torch, tvmconv.torch", "fork"), ("tvmconv.torch, torch", None)]
)
def test_threads_are_pytorchs_and_data_loader_workers_run(imports, start_method, tmp_path):
    # Workers of the default start method, forkserver, import the script, so it must be a file.
    script_path = tmp_path / "run_data_loader.py"
    script_path.write_text(SCRIPT.format(imports=imports, start_method=start_method))
    subprocess.run([sys.executable, script_path], check=True, timeout=240)
