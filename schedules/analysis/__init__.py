"""Classifies expressions, and groups them into stages."""
