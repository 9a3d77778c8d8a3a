"""Compilation targets, and the C compiler that links for them."""
