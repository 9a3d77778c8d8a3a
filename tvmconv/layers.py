"""Reads TOML files of layers, and ONNX and TFLite models, into workloads."""

import difflib
import inspect
import tomllib
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from tvmconv import arguments
from tvmconv.importers.formats import MODEL_SUFFIXES
from tvmconv.importers.source import ModelSource
from tvmconv.workloads import Workload, create_workload, get_tasks
lazy from tvmconv.importers.layers import read_model_layers

# The constructor parameter for each key that has a different name.
_KEYWORDS = {"input": "input_shape", "filter": "filter_shape", "indices": "return_indices"}


def read_layers(path: str | PathLike[str], batch: int | None = None) -> dict[str, Workload]:
    """Return a file's layers by name, in order. An error raises a `ValueError` that names the file, layer and key.

    `batch` is the size of a model's symbolic batch, and replaces the batch of a TOML file's layers.
    """
    if batch is not None:
        batch = arguments.parse_count("batch", batch)
    path = Path(path).expanduser()
    if path.suffix.lower() in MODEL_SUFFIXES:
        return _read_model_layers(path, batch)
    try:
        layers = parse_layers(path.read_text(encoding="utf-8-sig"))
        return layers if batch is None else {name: op.with_batch(batch) for name, op in layers.items()}
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: this is not UTF-8 text, as TOML must be ({error})") from None
    except tomllib.TOMLDecodeError as error:
        # The ASCII representation shows invisible and look-alike characters, such as a no-break space.
        line = error.doc.split("\n")[error.lineno - 1]
        raise ValueError(f"{path}: this is not valid TOML: {error}: {line[:200]!a}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_model_layers(path: Path, batch: int | None) -> dict[str, Workload]:
    layers, messages = read_model_layers(ModelSource(str(path), path.read_bytes(), path.absolute().parent), batch)
    for message in messages:
        warnings.warn(f"{path}: {message}", stacklevel=3)
    if not layers:
        raise ValueError(f"{path}: the model has no Conv or MaxPool layer that tvmconv supports")
    return layers


def parse_layers(text: str) -> dict[str, Workload]:
    layers = {}
    for name, table in _flatten_tables(tomllib.loads(text)):
        if name in layers:
            raise ValueError(f"two layers are called [{name}]")
        try:
            layers[name] = _parse_layer(table)
        except (ValueError, TypeError) as error:
            raise ValueError(f"layer [{name}]: {error}") from None
    if not layers:
        raise ValueError("there are no layers; each starts with a [name] line")
    return layers


def _flatten_tables(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each layer's name and table. TOML nests a dotted name such as [features.0], which is flattened again."""
    for name, table in document.items():
        if not isinstance(table, dict):
            raise ValueError(f"{name!r} is not a layer; each layer starts with a [name] line, in single brackets")
        subtables = {key: value for key, value in table.items() if isinstance(value, dict)}
        # In a layer, padding = {top = 1} is an invalid value, not a nested layer.
        if "op" in map(str.lower, table):
            subtables = {key: value for key, value in subtables.items() if _contains_layer(value)}
        if len(subtables) < len(table) or not table:
            yield prefix + name, {key: value for key, value in table.items() if key not in subtables}
        yield from _flatten_tables(subtables, f"{prefix}{name}.")


def _contains_layer(table: dict[str, Any]) -> bool:
    return any(
        key.lower() == "op" or (isinstance(value, dict) and _contains_layer(value)) for key, value in table.items()
    )


def _get_keys(task: str) -> tuple[list[str], list[str]]:
    """Return the required and the optional keys of `task`: the parameters of its operator's constructor."""
    workload_type, implied_keywords, gradient_method = get_tasks()[task]
    excluded = {*implied_keywords, "return_workspace", *(("bias", "activation") if gradient_method else ())}
    if implied_keywords.get("depthwise"):
        excluded.add("groups")
    keys = {keyword: key for key, keyword in _KEYWORDS.items() if key != "indices" or gradient_method}
    required: list[str] = []
    optional: list[str] = []
    for name, parameter in inspect.signature(workload_type).parameters.items():
        if name not in excluded:
            (required if parameter.default is parameter.empty else optional).append(keys.get(name, name))
    return required, optional


def _parse_layer(table: dict[str, Any]) -> Workload:
    values = {}
    for key, value in table.items():
        if key.lower() in values:
            raise ValueError(f"the key {key.lower()!r} is given twice")
        values[key.lower()] = value
    if "op" not in values:
        raise ValueError(f"the key 'op' is missing; it is one of {', '.join(get_tasks())}")
    task = arguments.parse_choice("op", values.pop("op"), get_tasks())
    required, optional = _get_keys(task)
    valid_keys = required + optional
    for key in values:
        if key not in valid_keys:
            close_matches = difflib.get_close_matches(key, valid_keys, n=1)
            hint = f"did you mean {close_matches[0]!r}?" if close_matches else f"its keys are {', '.join(valid_keys)}"
            raise ValueError(f"{task} has no key {key!r}; {hint}")
    for key in required:
        if key not in values:
            raise ValueError(f"the key {key!r} is missing")
    if "indices" in values:  # The workload's error message would name it return_indices.
        arguments.parse_flag("indices", values["indices"])
    return create_workload(task, **{_KEYWORDS.get(key, key): value for key, value in values.items()})
