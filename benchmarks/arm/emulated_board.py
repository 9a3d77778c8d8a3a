"""Shows that TVM's aarch64 wheel runs tvmconv, and that it can be tuned for over RPC. Emulated times are meaningless.

    benchmarks/arm/make_root.sh build/arm64 && python -m benchmarks.arm.emulated_board build/arm64

Needs the `tune` and `arm` extras and Debian's qemu-user. The tracker and the board listen on 127.0.0.1 only.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tvm.rpc.tracker import Tracker

import tvmconv

HOST, KEY, TARGET = "127.0.0.1", "emulated", "raspberry-pi-4"

CONVOLUTION_SCRIPT = """
import platform, tvmconv
from tvmconv.verification.checking import check_results, compute_expected_outputs, create_sample_inputs

tvmconv.set_num_threads(2)
op = tvmconv.Conv2d((2, 40, 40, 19), (3, 3, 19, 1), padding="SAME", depthwise=True)
inputs = create_sample_inputs(op)
check_results(tvmconv.depthwise_conv2d(*inputs, padding="SAME"), compute_expected_outputs(op, inputs))
print(f"On {platform.machine()} ({tvmconv.build(op).target.attrs['mcpu']}), a convolution matches the reference.")
"""

# It serves until its standard input closes.
SERVER_SCRIPT = f"""
import sys, time
from tvm import rpc

tracker = "{HOST}", int(sys.argv[1])
server = rpc.Server(host="{HOST}", port=9300, port_end=9400, tracker_addr=tracker, key="{KEY}", silent=True)
while not rpc.connect_tracker(*tracker).summary()["server_info"]:
    time.sleep(0.5)
print("The board has registered.", flush=True)
sys.stdin.read()
server.terminate()
"""


def tune_and_export(python: Path, directory: Path) -> None:
    layers = {"blur": tvmconv.Conv2d((1, 14, 14, 24), (3, 3, 24, 1), padding="SAME", depthwise=True)}
    log, pipes = directory / "tuning.log", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    tracker = Tracker(host=HOST, port=9400, port_end=9500, silent=True)
    try:
        with subprocess.Popen([python, "-c", SERVER_SCRIPT, str(tracker.port)], **pipes) as board:
            print(board.stdout.readline(), end="")
            [result] = tvmconv.tune(layers, log, 4, target=TARGET, tracker=f"{HOST}:{tracker.port}", key=KEY)
    finally:
        tracker.terminate()
    if result.failures:
        raise SystemExit(f"A trial failed: {result.failures[0].error}")
    print(f"{len(result.trials)} trials ran on the board, with checked results.")
    with tvmconv.apply_history_best(log):
        print(f"The export's config comes from: {tvmconv.build(layers['blur'], target=TARGET).config.origin}")
        tvmconv.export(layers, target=TARGET, out=directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="a directory from make_root.sh")
    root = parser.parse_args().root.absolute()
    subprocess.run([root / "python", "-c", CONVOLUTION_SCRIPT], check=True)
    with tempfile.TemporaryDirectory() as directory:
        tune_and_export(root / "python", Path(directory))
        selftest = Path(directory, "selftest")
        subprocess.run(["qemu-aarch64", "-L", root, "-cpu", "cortex-a72", selftest, "--no-timing"], check=True)


if __name__ == "__main__":
    main()
