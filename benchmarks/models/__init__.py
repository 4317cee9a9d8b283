"""Whole models: `python -m benchmarks.models --help`."""
