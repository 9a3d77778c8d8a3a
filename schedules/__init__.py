"""Lowers tensor expressions to vectorised, parallel TIR. This package imports TVM, and nothing from tvmconv."""

from .analysis.stage import Relaxation
from .heuristics.scheduler import Scheduler
from .ir.machine import Machine
from .program import Program
lazy from .registry import SCHEDULER_TYPES

__all__ = ["SCHEDULER_TYPES", "Machine", "Program", "Relaxation", "Scheduler"]
