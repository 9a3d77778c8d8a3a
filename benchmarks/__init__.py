"""Benchmarks tvmconv against other CPU libraries. Run `python -m benchmarks.scoreboard --help` in a checkout."""
