"""The templates, in the order in which a stage is offered to them. The last two accept every stage."""

from typing import Any

from .analysis.stage import Stage
from .heuristics.elementwise import ElementwiseScheduler
from .heuristics.filter_gradient import FilterGradientScheduler
from .heuristics.matmul import MatmulScheduler
from .heuristics.reduction import ReductionScheduler
from .heuristics.scheduler import Scheduler
from .heuristics.window import WindowScheduler
from .ir.machine import Machine

SCHEDULER_TYPES: tuple[type[Scheduler[Any]], ...] = (
    WindowScheduler,
    FilterGradientScheduler,
    MatmulScheduler,
    ReductionScheduler,
    ElementwiseScheduler,
)


def select_scheduler(stage: Stage, machine: Machine) -> Scheduler[Any]:
    return next(scheduler for scheduler_type in SCHEDULER_TYPES if (scheduler := scheduler_type.match(stage, machine)))
