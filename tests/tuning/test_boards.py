"""Tuning over RPC, with a tracker and servers on the loopback interface."""

import multiprocessing
import os
import time
from contextlib import ExitStack, closing

import pytest
import tvm_ffi
from tvm import rpc
from tvm.rpc.tracker import Tracker

import tvmconv
from tvmconv import Conv2d, tune
from tvmconv.records import logs
from tvmconv.records.record import Status
from tvmconv.toolchain.targets import resolve_target
from tvmconv.tuning.board_cpu import BoardCpuChecker
from tvmconv.tuning.measurement import Candidate
from tvmconv.tuning.remote_runner import RemoteRunner
from tvmconv.tuning.session import CpuModel
from tvmconv.tuning.tracker import TrackerClient

HOST = "127.0.0.1"
CONV = Conv2d((1, 4, 4, 16), (2, 2, 1, 16))
FAULTY_KERNEL = "int __tvm_ffi_bind_runtime(void) {{ return 0; }} int __tvm_ffi_main(void) {{ {body}; }}"


@pytest.fixture(scope="module")
def tracker():
    server = Tracker(HOST, 19190, 19290, silent=True)
    yield f"{HOST}:{server.port}"
    server.terminate()


@pytest.fixture
def start_board(tracker, request):
    """Start a server whose key is the test's name. A forked session starts quickly, and can report a mock CPU."""

    def start_server(start_method="fork", cpu_name=None):
        def initialize_server():
            multiprocessing.set_start_method(start_method)
            if cpu_name:
                tvm_ffi.register_global_func("target.llvm_get_system_cpu", lambda: cpu_name, override=True)

        key, address = request.node.name, (HOST, int(tracker.split(":")[1]))
        previous_count = TrackerClient(tracker).list_keys().count(key)
        options = {"tracker_addr": address, "key": key, "silent": True, "server_init_callback": initialize_server}
        server = rpc.Server(HOST, 19300, 19400, **options)
        stack.callback(server.terminate)
        while TrackerClient(tracker).list_keys().count(key) == previous_count:
            time.sleep(0.05)
        return server

    with ExitStack() as stack:
        yield start_server


@pytest.fixture
def remote_options(tracker, request):
    return {"tracker": tracker, "key": request.node.name}


def call_after_record(monkeypatch, record_count, function):
    append_record = logs.append_record

    def append_and_call(path, record):
        append_record(path, record)
        if len(path.read_text().splitlines()) == record_count:
            function()

    monkeypatch.setattr(logs, "append_record", append_and_call)


def test_two_boards_share_the_trials_and_one_may_disconnect(start_board, remote_options, monkeypatch):
    first_board, _ = start_board(), start_board("forkserver")
    call_after_record(monkeypatch, 2, first_board.terminate)
    sessions, open_session = [], RemoteRunner._open_session
    monkeypatch.setattr(RemoteRunner, "_open_session", lambda *args: sessions.append(1) or open_session(*args))
    monkeypatch.setattr("tvmconv.tuning.stage_tuner.ROUND_SIZE", 4)
    with pytest.warns(logs.TuningWarning, match="continuing with 1 of 2"):
        [result] = tune([CONV], trials=6, search="grid", **remote_options)
    assert len(result.trials) == 6 and not result.failures and result.config
    assert result.trials[0].threads == len(os.sched_getaffinity(0))
    assert len(sessions) < len(result.trials)
    with pytest.raises(ConnectionError, match=r"no board with the key 'absent' \(it has 'test_two"):
        tune([CONV], **remote_options | {"key": "absent"})


def test_a_network_is_tuned_and_timed_on_a_board(start_board, remote_options, concatenation_model):
    start_board()
    result = tune(network := tvmconv.compile(concatenation_model), trials=2, search="grid", **remote_options)
    assert not any(stage.search.failures for stage in result.stages) and all(stage.tuned for stage in network.stages)
    assert 0 < result.seconds <= result.seconds_before and all(stage.seconds > 0 for stage in result.stages)


def test_a_board_survives_a_crash_and_a_hang(start_board, remote_options, tmp_path, monkeypatch):
    start_board()
    monkeypatch.setattr("tvmconv.tuning.remote_runner.MEASURE_ATTEMPT_COUNT", 1)
    with closing(RemoteRunner(resolve_target("host"), 1, 0.5, **remote_options, cc=None)) as runner:
        for body, expected_status in ("__builtin_trap()", Status.CRASH), ("for (;;)", Status.TIMEOUT):
            (source := tmp_path / "kernel.c").write_text(FAULTY_KERNEL.format(body=body))
            [measurement] = runner.measure_interleaved(CONV, [Candidate((runner._link_library([], source),))], 3)
            assert measurement.status == expected_status
        runner._measure_pool.run_job(runner._open_session)


def test_a_board_with_another_cpu_is_rejected_when_it_joins(start_board, remote_options, tmp_path, monkeypatch):
    board, log = start_board(), tmp_path / "a.log"
    call_after_record(monkeypatch, 1, lambda: (start_board(cpu_name="generic"), board.terminate()))
    message = "does not match the target .*its CPU is 'generic'"
    with pytest.raises(ValueError, match=message):
        tune([CONV], log, 1, **remote_options)
    assert len(logs.read_records(log)) == 1


@pytest.mark.parametrize(
    ("target", "cpus", "message"),
    [
        ("raspberry-pi-4", ["aarch64 cortex-a72", "aarch64 cortex-a76"], "its CPU is 'cortex-a76'"),
        ("aarch64", ["aarch64 cortex-a53", "aarch64 cortex-a53", "aarch64 cortex-a72"], "cannot be compared"),
        ("aarch64", ["aarch64 generic", "x86_64 znver3"], "architecture is 'x86_64'"),
        ("armv7", ["armv7l cortex-a53", "aarch64 cortex-a53"], "architecture is 'aarch64'"),
        ("x86-64-v4", ["x86_64 znver5", "x86_64 znver3"], "lacks avx512f"),
    ],
)
def test_only_the_last_cpu_is_rejected(target, cpus, message):
    checker = BoardCpuChecker(resolve_target(target))
    *accepted, rejected = (CpuModel(f"{family}-linux-gnu", name) for family, name in map(str.split, cpus))
    for cpu in accepted:
        checker.check_cpu(cpu, "the board")
    with pytest.raises(ValueError, match=message):
        checker.check_cpu(rejected, "the board")
