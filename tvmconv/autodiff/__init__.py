"""Reverse-mode differentiation of tensor expressions."""

from .expressions import NotDifferentiableError
from .traversal import gradient
from .winners import maximum, selection, winner

__all__ = ["NotDifferentiableError", "gradient", "maximum", "selection", "winner"]
