"""Clocks, statistics, synthetic models and the benchmarks."""
