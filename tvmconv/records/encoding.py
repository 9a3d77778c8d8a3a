"""A record's line in a log: one JSON object in AutoTVM's layout."""

import functools
import json
import math
import re
from typing import Any

import tvm

from tvmconv.records.keys import BUILT_IN_TASKS, Layer, get_family
from tvmconv.records.record import InapplicableRecordError, Knob, Record, Status

_RECORD_PREFIX = '{"input": ['
# The top-level keys of AutoTVM's versions 0.2, which is also our layout, and 0.1.
_LAYOUTS = ({"input", "config", "result", "version"}, {"i", "r", "v"})


def encode_record(record: Record) -> str:
    keywords = json.loads(record.layer.keywords_json)
    keywords["input_shape"][0] = record.batch
    extension: dict[str, Any] = {"threads": record.threads}
    extension |= {"stage": record.stage} if record.stage is not None else {}
    extension |= {"partition": record.partition_hash} if record.partition_hash else {}
    extension |= {"error": record.error} if record.error else {}
    extension |= {"timeout": record.timeout} if record.timeout else {}
    extension |= {"verdict": True, "default_cost": record.default_cost} if record.is_selected else {}
    extension |= {"confirmed": True} if record.is_confirmed else {}
    entity = [[name, "ot", value] for name, value in record.knobs]
    return json.dumps(
        {
            "input": [record.cpu, record.layer.task, [], keywords],
            "config": {"index": record.index, "code_hash": record.template_hash, "entity": entity},
            "result": [record.costs, record.status, record.elapsed, record.timestamp],
            "version": 0.2,
            "tvm_version": tvm.__version__,
            "tvmconv": extension,
        }
    )


def decode_record(line: str) -> Record:
    """Raise `InapplicableRecordError` unless `line` is a valid record of any version of tvmconv."""
    try:
        row = json.loads(line)
        if "tvmconv" in row or not _has_record_layout(row):
            return _parse_row(row)
    except ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError:
        raise InapplicableRecordError("truncated or malformed") from None
    raise InapplicableRecordError("from AutoTVM, whose templates differ from tvmconv's (tune again)")


def is_record_line(line: str) -> bool:
    """Return whether `line` has the layout of a record of tvmconv or AutoTVM, or is the truncated start of one."""
    try:
        return _has_record_layout(json.loads(line))
    except ValueError, RecursionError:
        after_prefix = line.removeprefix(_RECORD_PREFIX)
        return after_prefix != line and '"llvm'.startswith(after_prefix[:5])


def _has_record_layout(row: object) -> bool:
    return isinstance(row, dict) and any(keys <= row.keys() for keys in _LAYOUTS)


@functools.lru_cache(1024)
def _parse_layer(task: str, keywords_json: str) -> Layer:
    """Validate a built-in operator's layer, as an invalid one would never match and never be reported."""
    layer = Layer(task, keywords_json)
    get_family(layer)  # This also validates the convolution or pool in a network's stage.
    return Layer.from_workload(layer.create_workload(1)) if task in BUILT_IN_TASKS else layer


def _parse_timeout(extension: dict[str, Any]) -> float:
    """Release 0.1.0 stored the limit only in the error message."""
    match = re.search(r"took over (\S+) s", str(extension.get("error")))
    return float(extension.get("timeout") or (match[1] if match else 0))


def _parse_row(row: dict[str, Any]) -> Record:
    cpu, task, _, keywords = row["input"]
    costs, status, elapsed, timestamp = row["result"]
    config, extension = row["config"], row["tvmconv"]
    batch, keywords["input_shape"][0] = keywords["input_shape"][0], None
    record = Record(
        cpu=str(cpu),
        layer=_parse_layer(str(task), json.dumps(keywords, sort_keys=True)),
        batch=int(batch),
        threads=int(extension["threads"]),
        template_hash=str(config["code_hash"]),
        index=int(config["index"]),
        # A value of any other type becomes a string that no knob accepts.
        knobs=tuple(
            (str(name), value if isinstance(value, Knob) else repr(value)) for name, _, value in config["entity"]
        ),
        costs=tuple(map(float, costs)),
        status=int(status),
        elapsed=float(elapsed),
        timestamp=float(timestamp),
        error=str(extension.get("error", "")),
        timeout=_parse_timeout(extension) if status in (Status.TIMEOUT, Status.COMPILE_TIMEOUT) else 0,
        is_selected=extension.get("verdict") is True,
        default_cost=float(extension["default_cost"]) if extension.get("default_cost") else None,
        is_confirmed=extension.get("confirmed") is True,
        stage=extension.get("stage"),
        partition_hash=str(extension["partition"]) if "partition" in extension else None,
    )
    if not record.costs or not all(0 < value < math.inf for value in (*record.costs, record.batch)):
        raise ValueError("the costs and the batch size must be positive")
    if record.stage is not None and not (type(record.stage) is int and record.stage >= 0 and record.partition_hash):
        raise ValueError("stage must be an index, and needs a partition")
    return record
