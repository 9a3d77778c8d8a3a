"""Passes users' arrays to a compiled function, and allocates its results."""
