"""Selects the importer of a model file."""

import importlib
import importlib.util
from types import ModuleType

from tvmconv.importers.source import ModelSource

# By the format's name, which is also its file suffix, its package here and its extra.
_REQUIRED_MODULES = {"onnx": ("onnx", "onnx_ir"), "tflite": ("tflite",)}
_TFLITE_IDENTIFIER = b"TFL3"
MODEL_SUFFIXES = tuple(f".{name}" for name in _REQUIRED_MODULES)


def detect_format(source: ModelSource) -> str:
    is_tflite = source.content[4:8] == _TFLITE_IDENTIFIER or source.name.lower().endswith(".tflite")
    return "tflite" if is_tflite else "onnx"


def load_importer(source: ModelSource) -> ModuleType:
    model_format = detect_format(source)
    if not all(map(importlib.util.find_spec, _REQUIRED_MODULES[model_format])):
        raise ModuleNotFoundError(f"reading {source.name} needs an extra: pip install 'tvmconv[{model_format}]'")
    return importlib.import_module(f"tvmconv.importers.{model_format}")
