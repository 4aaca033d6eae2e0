"""The suites behind scripts/benchmark.py."""
