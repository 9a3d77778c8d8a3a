"""A small network with a NumPy reference, a tuning log for it, and the command line."""

import numpy as np
import onnx
from onnx_models import create_array, create_model
from typer.testing import CliRunner

from tvmconv import reference
from tvmconv.cli import app
from tvmconv.records.encoding import encode_record
from tvmconv.records.keys import Layer, hash_partition, hash_template
from tvmconv.records.record import Record, get_cpu_key
from tvmconv.schedules import Machine

SHAPE = (1, 4, 6, 6)
WEIGHTS = create_array(8, 4, 3, 3)


def create_conv_model(shape=SHAPE, weights=WEIGHTS):
    body = "[conv] c = Conv <pads = [1, 1, 1, 1]> (x, w)  [relu] y = Relu(c)"
    return create_model(body, {"x": shape}, {"w": weights})


def compute_conv(x, weights=WEIGHTS, activation="relu"):
    return reference.conv2d(x, weights, padding=1, layout="NCHW", activation=activation)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected, "float32"), rtol=1e-4, atol=1e-4, strict=True)


def save_model(path, model, **options):
    onnx.save(model, path, **options)
    return path


def write_tuning_log(path, network, config_index=1):
    """Write one record, for the stage of `network` that has the most multiply-adds."""
    workload = max((stage.workload for stage in network.stages), key=lambda workload: workload.flops)
    program = workload.create_program(Machine.from_target(network.target))
    knobs = tuple(program.primary_scheduler.get_search_space()[config_index].items())
    keys = get_cpu_key(network.target), Layer.from_workload(workload), 1, 1, hash_template(program.primary_scheduler)
    options = {"is_selected": True, "is_confirmed": True, "partition_hash": hash_partition(program)}
    record = Record(*keys, config_index, knobs, (1.0,), 0, 1.0, 1.0, **options)
    path.write_text(encode_record(record) + "\n")
    return path


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
