"""Reading logs and using their records. The records here are synthetic, so nothing is measured."""

import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import tvmconv
from tvmconv import Conv2d, MaxPool2d, apply_history_best, build, runtime
from tvmconv.cli import app
from tvmconv.records import logs
from tvmconv.records.encoding import decode_record, encode_record
from tvmconv.records.keys import Layer, hash_partition, hash_template
from tvmconv.records.logs import TuningWarning
from tvmconv.records.record import Record, Status, get_cpu_key, select_best_records
from tvmconv.schedules import Machine, Program
from tvmconv.toolchain.targets import resolve_target

pytestmark = pytest.mark.filterwarnings("error::tvmconv.records.logs.TuningWarning")

OP = Conv2d((1, 4, 4, 8), (2, 2, 1, 8))
TWO_STAGE_OP = MaxPool2d((1, 6, 6, 8), 2).grad_input()
# Kernels for another architecture are not compiled until needed, which keeps these tests quick.
BOARD = "raspberry-pi-4" if "x86" in get_cpu_key(resolve_target("host")) else "x86-64-v3"
SPACE = OP.space(BOARD)
AUTOTVM_LINE = (
    '{"input": ["llvm -keys=cpu", "depthwise_conv2d_NCHWc.x86", [["TENSOR", [1, 8, 4, 4], "float32"]], {}], "config": '
    '{"index": 7, "code_hash": null, "entity": [["tile_ic", "sp", [-1, 8]]]}, "result": [[1e-05], 0, 1.2, 1600000000],'
    ' "version": 0.2, "tvm_version": "0.8.dev0"}'
)


@pytest.fixture(autouse=True)
def isolate_logs(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("TVMCONV_TUNING_LOG")


def create_record(index, seconds=1.0, op=OP, target=BOARD, stage=None, **changes):
    target = resolve_target(target)
    program = Program(*op.tensors(), Machine.from_target(target))
    scheduler = program.schedulers[program.primary_index if stage is None else stage]
    knobs = tuple(scheduler.get_search_space()[index].items())
    keys = get_cpu_key(target), Layer.from_workload(op), op.batch, 1, hash_template(scheduler)
    record = Record(*keys, index, knobs, (seconds,), 0, 1.0, 1.0, stage=stage, partition_hash=hash_partition(program))
    return replace(record, **changes)


def write_log(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line if isinstance(line, str) else encode_record(line)}\n" for line in lines))
    return path


def get_config(log, op=OP):
    with apply_history_best(log):
        return build(op, target=BOARD).config


def test_a_record_has_autotvms_layout_and_survives_a_round_trip():
    record = create_record(1, is_selected=True, default_cost=2.0)
    row = json.loads(encode_record(record))
    assert row["input"][1] == "conv2d" and row["version"] == 0.2
    assert row["config"]["entity"] == [[name, "ot", value] for name, value in SPACE[1].items()]
    assert row["result"] == [[1.0], 0, 1.0, 1.0]
    assert decode_record(encode_record(record)) == record


def test_the_order_is_explicit_then_per_user_then_shipped_then_the_default(tmp_path, monkeypatch):
    def assert_config(index, origin):
        actual = build(OP, target=BOARD).config
        assert actual == SPACE[index] and actual.origin == origin

    cpu = create_record(0).cpu
    monkeypatch.setattr(logs, "SHIPPED_DIRECTORY", tmp_path / "shipped")
    assert_config(0, "default rules")
    assert_config(1, f"shipped log {write_log(logs.SHIPPED_DIRECTORY / logs.get_file_name(cpu), create_record(1))}")
    assert_config(2, f"per-user log {write_log(logs.get_user_log_path(cpu), create_record(2, 2.0))}")
    monkeypatch.setenv("TVMCONV_TUNING_LOG", str(write_log(tmp_path / "variable.log", create_record(3, 3.0))))
    with apply_history_best(write_log(tmp_path / "block.log", create_record(4, 4.0))):
        assert_config(4, f"log {tmp_path / 'block.log'}")
        assert build(OP, target=BOARD, config=SPACE[0]).config.origin == "explicit"
    assert_config(3, f"log {tmp_path / 'variable.log'}")
    monkeypatch.setenv("TVMCONV_TUNING_LOG", "None")
    assert_config(0, "default rules")


def test_apply_history_best_affects_calls_that_were_resolved_earlier(tmp_path, monkeypatch):
    loaded_configs, load = [], runtime.load_kernel
    monkeypatch.setattr(
        runtime,
        "load_kernel",
        lambda *arguments: loaded_configs.append(arguments[1].__self__.config) or load(*arguments),
    )
    tvmconv.compiler.kernel.clear_caches()
    x, w = np.ones(OP.input_shape, "float32"), np.ones((2, 2, 8, 1), "float32")
    tvmconv.depthwise_conv2d(x, w)
    with apply_history_best(write_log(tmp_path / "a.log", create_record(1, target="host"))):
        assert (tvmconv.depthwise_conv2d(x, w) == 4).all()
    tvmconv.depthwise_conv2d(x, w)
    assert loaded_configs == [OP.space()[index] for index in (0, 1, 0)]


def test_both_forms_of_a_gradient_and_all_names_of_a_cpu_share_records(tmp_path):
    depthwise = Conv2d(OP.input_shape, (2, 2, 8, 1), depthwise=True)
    assert get_config(
        write_log(tmp_path / "a.log", create_record(1, op=OP.grad_filter())), depthwise.grad_filter()
    ).tuned
    native_target = {"mtriple": "aarch64-unknown-linux-gnu", "mcpu": "cortex-a72"}
    assert get_cpu_key(resolve_target(native_target)) == get_cpu_key(resolve_target("raspberry-pi-4"))


def test_a_selected_config_is_borrowed_only_if_it_is_valid_and_no_record_matches_exactly(tmp_path):
    op, selection = replace(OP, bias=True, activation="relu"), create_record(1, is_selected=True)
    config = get_config(log := write_log(tmp_path / "a.log", selection), op)
    assert config == SPACE[1] and config.origin == f"log {log} (borrowed from another epilogue)"
    assert not get_config(log, replace(op, stride=2)).tuned
    invalid = replace(selection, knobs=tuple((SPACE[1] | {"rows": 10**6}).items()))
    assert not get_config(write_log(tmp_path / "b.log", invalid, create_record(2)), op).tuned
    assert not get_config(write_log(tmp_path / "c.log", create_record(2)), op).tuned
    user_log = write_log(logs.get_user_log_path(selection.cpu), create_record(2, op=op))
    assert get_config(log, op).origin == f"per-user log {user_log}"


def test_a_users_log_is_borrowed_by_a_cpu_with_the_same_vector_unit():
    record = create_record(1, target="cortex-a53", is_selected=True)
    log = write_log(logs.get_user_log_path(record.cpu), record)
    config = build(OP, target="cortex-a76").config
    assert config == dict(record.knobs) and config.origin == f"per-user log {log} (borrowed from another CPU)"
    assert not build(OP, target="armv7").config.tuned


def test_the_nearest_batch_is_used(tmp_path):
    log = write_log(tmp_path / "a.log", create_record(1, 1.0), create_record(2, 50.0, batch=32))
    assert [get_config(log, OP.with_batch(n)) for n in (0, 4, 8, 999)] == [SPACE[1], SPACE[1], SPACE[2], SPACE[2]]


def test_the_latest_selection_precedes_a_faster_trial_and_a_wrong_config_is_excluded():
    outlier, old, new = (
        create_record(1, 0.1),
        create_record(2, 0.5, is_selected=True),
        create_record(0, 1.0, is_selected=True, timestamp=2.0),
    )
    assert select_best_records([new, outlier, old]) == [new]
    assert select_best_records([create_record(2), outlier, create_record(3, 0.01, status=Status.CRASH)]) == [outlier]
    assert select_best_records([outlier, replace(outlier, status=Status.WRONG_RESULT)]) == []


def test_records_that_do_not_apply_are_counted_by_reason(tmp_path):
    other_cpu_records = [create_record(2, 0.1, target="armv7")] * 2
    lines = [
        AUTOTVM_LINE,
        *other_cpu_records,
        create_record(3, 0.1, template_hash="0"),
        create_record(1),
        "[]",
        encode_record(create_record(4, 0.1))[:-40],
    ]
    reasons = "6 of 7 records.*1 from AutoTVM.*2 for another CPU.*cortex-a7.*1 for a template.*changed.*2 truncated"
    with pytest.warns(TuningWarning, match=reasons):
        assert get_config(write_log(tmp_path / "a.log", *lines)) == SPACE[1]


@pytest.mark.parametrize("value", [10**9, -1, "__import__('os')", [1], None, 1.5])
def test_knobs_outside_the_space_are_refloaded_configs(tmp_path, value):
    row = json.loads(encode_record(create_record(1)))
    row["config"]["entity"][0][2] = value
    with pytest.warns(TuningWarning, match="outside the template's space"):
        assert not get_config(write_log(tmp_path / "a.log", json.dumps(row))).tuned


def test_a_record_of_an_impossible_layer_is_counted(tmp_path):
    with pytest.warns(TuningWarning, match="1 truncated or malformed"):
        assert not get_config(
            write_log(tmp_path / "a.log", encode_record(create_record(1)).replace("4, 4, 8]", "4.0, 4, 8]"))
        ).tuned


def test_a_log_with_a_byte_order_mark_comments_and_crlf(tmp_path):
    log = tmp_path / "a.log"
    log.write_bytes(
        f"\ufeff# mine\r\n\r\n  {encode_record(create_record(2, 2.0))}\r\n{encode_record(create_record(1))}".encode()
    )
    assert get_config(log) == SPACE[1]


def test_concatenated_logs_with_byte_order_marks(tmp_path):
    parts = f"{encode_record(create_record(2, 2.0))}\n", "# mine\n", "\n", f"{encode_record(create_record(1))}\n"
    log = tmp_path / "a.log"
    log.write_bytes(b"".join(part.encode("utf-8-sig") for part in parts))
    assert get_config(log) == SPACE[1]


def test_a_missing_log_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError), apply_history_best(tmp_path / "absent.log"):
        pass
    monkeypatch.setenv("TVMCONV_TUNING_LOG", str(tmp_path / "absent.log"))
    with pytest.raises(ValueError, match=r"TVMCONV_TUNING_LOG.*absent\.log"):
        build(OP, target=BOARD)


def test_writers_share_a_file_and_start_after_a_truncated_line(tmp_path):
    log, record = tmp_path / "a.log", create_record(1)
    log.write_text('{"input": ["ll')
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: logs.append_record(log, replace(record, index=index)), range(200)))
    with pytest.warns(TuningWarning, match="1 truncated"):
        assert sorted(record.index for record in logs.read_records(log)) == list(range(200))


def test_best_keeps_one_record_for_each_cpu_layer_and_batch(tmp_path):
    best_records = [
        create_record(1),
        create_record(1, batch=8),
        create_record(0, target="cortex-a53"),
        create_record(0, op=MaxPool2d((1, 4, 4, 8), 2)),
    ]
    log = write_log(tmp_path / "a.log", create_record(2, 2.0), *best_records)
    assert CliRunner().invoke(app, ["best", str(log), "--out", str(log)]).exit_code == 0
    assert logs.read_records(log) == best_records


def test_best_keeps_and_reports_records_that_no_longer_apply_unless_it_prunes(tmp_path):
    current, stale = create_record(1), create_record(2, 0.1, template_hash="0", is_selected=True)
    future_line = encode_record(current).replace('"float32"', '"float8"')
    other_lines = ["# comment", AUTOTVM_LINE, future_line]
    log = write_log(tmp_path / "a.log", current, replace(stale, is_selected=False), stale, *other_lines)
    with pytest.warns(TuningWarning, match="2 for a template that has changed"):
        assert logs.write_best_records([log], log) == 2
    assert log.read_text().splitlines() == [encode_record(current), encode_record(stale), *other_lines]
    with pytest.warns(TuningWarning, match="template that has changed"):
        assert get_config(log) == SPACE[1]
    with warnings.catch_warnings(action="always"):
        result = CliRunner().invoke(app, ["best", str(log), "--out", str(log), "--prune"])
    assert result.exit_code == 0 and "1 for a template that has changed" in result.stderr
    assert log.read_text().splitlines() == [encode_record(current), "# comment"]


def test_best_creates_no_file_without_a_usable_record(tmp_path):
    log = write_log(tmp_path / "a.log", create_record(1, status=Status.CRASH))
    assert CliRunner().invoke(app, ["best", str(log), "--out", str(tmp_path / "b.log")]).exit_code == 2
    assert list(tmp_path.iterdir()) == [log]


@pytest.mark.parametrize(
    "content",
    [
        b'{"accuracy": 0.93}\n',
        b'{\n  "input": ["llvm"]\n}\n',
        b'{"input": ["llvm", 1], "output": 2}\n' * 2,
        b'{"input": "text", "config": {}, "result": 1}\n',
        b'\x08\x07\x12\xff\x00\n{"input": ["llvm\n',
        b"\x00" * 100,
        b"[block]\n",
        b"# Title\n",
        b"Notes\n" + AUTOTVM_LINE.encode(),
    ],
    ids=lambda content: ascii(content[:20]),
)
def test_a_file_that_is_not_a_log_is_left_unchanged(tmp_path, content):
    log, path = write_log(tmp_path / "a.log", create_record(1)), tmp_path / "other"
    layers = write_log(tmp_path / "net.toml", "[pool]", 'op = "max_pool2d"', "input = [1, 4, 4, 8]", "window = 2")
    path.write_bytes(content)
    for command in ["best", str(log), "--out"], ["tune", str(layers), "--log"]:
        result = CliRunner().invoke(app, [*command, str(path)])
        assert result.exit_code == 2 and "not a tuning log" in result.stderr and path.read_bytes() == content


def test_a_log_must_be_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe":
        with pytest.raises(ValueError, match="not a tuning log"):
            logs.create_log(path)


@pytest.mark.parametrize("text", ["", "\n", '{"input": ["ll', f"# comment\n{AUTOTVM_LINE}\n"])
def test_empty_truncated_and_autotvm_logs_can_be_appended_to(tmp_path, text):
    (log := tmp_path / "a.log").write_text(text)
    logs.create_log(log)
    logs.append_record(log, create_record(1))
    assert log.read_text().startswith(text)
    assert decode_record(log.read_text().splitlines()[-1]) == create_record(1)


def test_a_warning_contains_no_control_characters(tmp_path):
    with pytest.warns(TuningWarning, match="for another CPU") as caught:
        get_config(write_log(tmp_path / "\x1b[2J.log", create_record(1, cpu="\x1b]0;title\x07")))
    assert str(caught[0].message).isprintable()


def get_stage_configs(log, config=None):
    with apply_history_best(log):
        return build(TWO_STAGE_OP, target=BOARD, config=config).configs


def test_each_stage_takes_its_own_record(tmp_path):
    first, primary = create_record(1, op=TWO_STAGE_OP, stage=0), create_record(2, op=TWO_STAGE_OP)
    log = write_log(tmp_path / "a.log", first, primary)
    assert logs.read_records(log) == select_best_records([first, primary]) == [first, primary]
    assert get_stage_configs(log) == (dict(first.knobs), dict(primary.knobs))
    assert [config.origin for config in get_stage_configs(log, [None, {}])] == [f"log {log}", "explicit"]
    assert [config.origin for config in get_stage_configs(log, {})] == ["default rules", "explicit"]


def test_a_record_without_stage_fields_applies_to_the_primary_stage_until_it_is_superseded(tmp_path):
    old = create_record(1, op=TWO_STAGE_OP, partition_hash=None, is_selected=True)
    assert json.loads(encode_record(old))["tvmconv"].keys() == {"threads", "verdict", "default_cost"}
    first, primary = get_stage_configs(write_log(tmp_path / "a.log", old))
    assert not first.tuned and primary == dict(old.knobs)
    new = create_record(2, op=TWO_STAGE_OP, is_selected=True, timestamp=2.0)
    assert select_best_records([old, new]) == [new]


@pytest.mark.parametrize("stage", [None, 0])
def test_a_record_of_another_partition_is_reported_and_hides_no_other(tmp_path, stage):
    current = create_record(1, op=TWO_STAGE_OP, stage=stage)
    stale = create_record(2, op=TWO_STAGE_OP, stage=stage, partition_hash="0", is_selected=True)
    with pytest.warns(TuningWarning, match="partition into stages that has changed"):
        configs = get_stage_configs(write_log(tmp_path / "a.log", stale, current))
    assert [config for config in configs if config.tuned] == [dict(current.knobs)]


@pytest.mark.parametrize("stage", [-1, 2, "0", True])
def test_an_invalid_stage_is_reported(tmp_path, stage):
    record = replace(create_record(1, op=TWO_STAGE_OP), stage=stage)
    with pytest.warns(TuningWarning, match="malformed|partition"):
        assert not any(config.tuned for config in get_stage_configs(write_log(tmp_path / "a.log", record)))


def test_without_the_extras_the_package_imports_and_tune_says_what_to_install():
    script = (
        "import sys; sys.modules.update(dict.fromkeys('xgboost psutil cloudpickle tornado matplotlib onnx'.split()))\n"
        "import tvmconv, tvmconv.cli; tvmconv.tune([tvmconv.MaxPool2d((1, 2, 2, 1), 2)])"
    )
    assert (
        "pip install 'tvmconv[tune]'"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def check_shipped_log(path):
    """A record that cannot apply raises, or warns, which is an error in this file."""
    records = logs.read_records(path)
    assert records and len(records) == len(select_best_records(records))
    for record in records:
        assert path.name == logs.get_file_name(record.cpu)
        options = dict(option[1:].split("=") for option in record.cpu.split()[1:])
        target = resolve_target({"mtriple": f"{options['mtriple']}-linux-gnu", "mcpu": options["mcpu"]})
        op = record.layer.create_workload(record.batch)
        assert (get_cpu_key(target), Layer.from_workload(op)) == (record.cpu, record.layer)
        record.resolve_config(Program(*op.tensors(), Machine.from_target(target)))


def test_every_shipped_record_still_applies():
    assert (logs.SHIPPED_DIRECTORY / "README.md").is_file()
    for path in logs.SHIPPED_DIRECTORY.glob("*.log"):
        check_shipped_log(path)


def test_a_stale_shipped_record_is_detected(tmp_path):
    path = tmp_path / logs.get_file_name(create_record(0).cpu)
    check_shipped_log(write_log(path, create_record(1)))
    with pytest.raises(TuningWarning, match="changed"):
        check_shipped_log(write_log(path, create_record(1, template_hash="0")))
    with pytest.raises(ValueError, match="outside"):
        check_shipped_log(write_log(path, create_record(1, knobs=(("gone", 1),))))
