"""Creates workloads from the task names in layers files and tuning logs. Defining a class registers its tasks."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tvmconv import arguments
from tvmconv.workloads.base import WORKLOAD_TYPES, DerivedGradient, Gradient, Workload
from tvmconv.workloads.convolution import Conv2d


class Task(NamedTuple):
    """The class of a task's forward workload, the arguments that the name implies, and the method for a gradient."""

    workload_type: type[Workload]
    implied_keywords: Mapping[str, Any]
    gradient_method: str | None


def _get_type_tasks(workload_type: type[Workload]) -> dict[str, Task]:
    # Neither lookup sees an inherited value, so a subclass does not replace its base class's tasks.
    attributes = vars(workload_type)
    name = attributes["task"] if isinstance(attributes.get("task"), str) else workload_type.get_default_task()
    return {
        variant + suffix: Task(workload_type, keywords, method)
        for variant, keywords in attributes.get("task_variants", {name: {}}).items()
        for suffix, method in {"": None, **workload_type.gradient_methods}.items()
    }


def _get_operator_types() -> list[type[Workload]]:
    return [workload_type for workload_type in WORKLOAD_TYPES if not issubclass(workload_type, Gradient)]


def get_tasks() -> dict[str, Task]:
    """Return the tasks of every operator defined so far. A redefined class replaces its earlier definition."""
    tasks: dict[str, Task] = {}
    for workload_type in _get_operator_types():
        for name, task in _get_type_tasks(workload_type).items():
            if name not in tasks or not tasks[name].workload_type.__module__.startswith("tvmconv."):
                tasks[name] = task
    return tasks


CONV_TASKS = tuple(_get_type_tasks(Conv2d))


def create_workload(task: str, input_shape: Sequence[int], **keywords: Any) -> Workload:
    """Return the workload of `task`, from the constructor arguments of its forward operator."""
    tasks = get_tasks()
    workload_type, implied_keywords, gradient_method = tasks[arguments.parse_choice("task", task, tasks)]
    keywords = {name: _to_tuples(value) for name, value in {"input_shape": input_shape, **keywords}.items()}
    forward = workload_type(**keywords, **implied_keywords)
    return getattr(forward, gradient_method)() if gradient_method else forward


def from_description(task: str, keywords: Mapping[str, Any], batch: int = 1) -> Workload:
    """Return the workload whose `describe()` returned `task` and `keywords`."""
    keywords = {**keywords, "input_shape": (batch, *keywords["input_shape"][1:])}
    if task not in get_tasks():
        if match := re.fullmatch(r"(.+)_grad(?:_(\d+))?", task):
            return DerivedGradient(from_description(match[1], keywords, batch), int(match[2] or 0))
        # A class that implements `task` as a property reveals the name only through an instance.
        for workload_type in reversed(_get_operator_types()):
            with contextlib.suppress(TypeError, ValueError):
                if (op := workload_type(**{name: _to_tuples(value) for name, value in keywords.items()})).task == task:
                    return op
    return create_workload(task, **keywords)


def _to_tuples(value: Any) -> Any:
    """Return `value` with its lists as tuples, which a frozen dataclass can hash."""
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
