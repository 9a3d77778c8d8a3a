"""`tune`. This module imports without extras; the search and the workers need the `tune` extra."""

import importlib.util
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, overload

from tvmconv import arguments
from tvmconv.compiler.kernel import clear_caches
from tvmconv.compiler.network import Network
from tvmconv.records import history, logs
from tvmconv.records.record import get_cpu_key
from tvmconv.runtime import get_num_threads
from tvmconv.runtime.launcher import MAX_THREADS
from tvmconv.terminal import escape_control_characters
from tvmconv.toolchain.targets import TargetLike, get_unsupported_reason, resolve_target
from tvmconv.tuning import report
from tvmconv.tuning.options import (
    DEFAULT_NETWORK_SECONDS,
    DEFAULT_TRIAL_COUNT,
    NetworkResult,
    Options,
    Result,
    parse_duration,
)
from tvmconv.workloads import Workload
from tvmconv.workloads.subgraph import Subgraph
lazy from tvmconv.tuning.layer_tuner import tune_layer
lazy from tvmconv.tuning.network_tuner import NetworkTuner
lazy from tvmconv.tuning.remote_runner import RemoteRunner
lazy from tvmconv.tuning.runner import Runner
lazy from tvmconv.tuning.stage_tuner import TuningContext

Layers = Workload | Iterable[Workload] | Mapping[str, Workload]


def _require_modules(*modules: str) -> None:
    if missing_names := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(f"tuning needs {', '.join(missing_names)}: pip install 'tvmconv[tune]'")


def _parse_layers(layers: Layers) -> dict[str, Workload]:
    if isinstance(layers, Mapping):
        ops = {str(name): op for name, op in layers.items()}
    else:
        items = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        ops = {f"layer {index}": op for index, op in enumerate(items, 1)}
    for name, op in ops.items():
        if not isinstance(op, Workload):
            raise TypeError(f"tune takes workloads, such as Conv2d or MaxPool2d, or a network, not {op!r}")
        if isinstance(op, Subgraph):
            raise TypeError("a network's stage is tuned inside its network; pass the network to tune")
        if any(0 in operand.shape for operand in op.inputs):
            raise ValueError(f"[{escape_control_characters(name)}] has an empty input, so there is nothing to measure")
    return ops


def _tune_layers(context: TuningContext, ops: Mapping[str, Workload]) -> list[Result]:
    results = []
    with report.ProgressBar(len(ops)) as progress_bar:
        for name, op in ops.items():
            progress_bar.start_layer(name)
            results.append(tune_layer(context, name, op, context.options.seconds or math.inf, progress_bar.update))
    return results


@overload
def tune(
    layers: Network, log: logs.PathLike | None = ..., trials: int | None = ..., **options: Any
) -> NetworkResult: ...
@overload
def tune(layers: Layers, log: logs.PathLike | None = ..., trials: int | None = ..., **options: Any) -> list[Result]: ...
def tune(  # type: ignore[misc]
    layers: Network | Layers,
    log: logs.PathLike | None = None,
    trials: int | None = None,
    *,
    seconds: float | None = None,
    early_stopping: int | None = None,
    search: str = "xgboost",
    target: TargetLike | None = None,
    tracker: str | None = None,
    key: str | None = None,
    cc: str | None = None,
    threads: int | None = None,
    timeout: float = 30,
    seed: int = 0,
    plot: logs.PathLike | None = None,
) -> NetworkResult | list[Result]:
    """Find the fastest config of each stage of a network or of layers, and append each trial to `log` or the user's.

    `trials` is per layer or network stage, by default 64. `seconds` is per layer, or for a whole network, which gets
    300 if neither is given. What is already in the log counts, so the same call resumes.
    `target` is by default the network's, or "host".
    `early_stopping` ends a stage after that many trials without improvement. `timeout` limits one measurement.
    With `tracker` ("HOST:PORT") and `key`, candidates are linked by `cc` and measured on the tracker's boards.
    """
    network, ops = (layers, {}) if isinstance(layers, Network) else (None, _parse_layers(layers))
    resolved_target = resolve_target((network.target if network else "host") if target is None else target)
    if network and trials is None and seconds is None:
        seconds = DEFAULT_NETWORK_SECONDS
    options = Options(DEFAULT_TRIAL_COUNT if trials is None else trials, seconds, early_stopping, search, seed)
    timeout = parse_duration("timeout", timeout)
    if threads is not None and (threads := arguments.parse_count("threads", threads)) > MAX_THREADS:
        raise ValueError(f"threads must be at most {MAX_THREADS}, not {threads}")
    if (tracker is None) != (key is None):
        raise ValueError("tracker and key must be given together: the tracker's HOST:PORT and the boards' key")
    if tracker is None and (unsupported_reason := get_unsupported_reason(resolved_target)):
        raise ValueError(
            f"code for {resolved_target.attrs['mcpu']} cannot be measured here, as {unsupported_reason}; "
            "tune on that machine, or give a tracker and a key to measure on boards"
        )
    _require_modules("xgboost", "psutil", "cloudpickle", *["matplotlib"] * (plot is not None))
    cpu = get_cpu_key(resolved_target)
    log_path = logs.get_user_log_path(cpu) if log is None else Path(log).expanduser()
    logs.check_log_path(log_path)
    if plot is not None:
        report.check_plot_path(Path(plot).expanduser(), log_path)
    if log is None and history.is_lookup_disabled():
        logs.emit_warning(f"the per-user log will not be used while {history.LOG_VARIABLE} is 'none'")
    plan = network.create_plan() if network else None
    runner = (
        Runner(resolved_target, threads or get_num_threads(), timeout)
        if tracker is None or key is None
        else RemoteRunner(resolved_target, threads, timeout, str(tracker), key, cc)
    )
    try:
        with closing(runner):
            context = TuningContext.open(runner, options, log_path)
            result = NetworkTuner(context, plan).run() if plan else _tune_layers(context, ops)
    finally:
        clear_caches()  # Kernels that were built earlier may now have a record.
    if network:
        network.logs = network.logs if log is None else (log_path.absolute(), *network.logs)
        network.unload()
    if plot is not None:
        searches = result if isinstance(result, list) else [stage.search for stage in result.stages]
        report.write_plot(searches, Path(plot).expanduser())
    return result
