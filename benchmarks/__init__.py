"""Benchmarks. Each prints ratios within one run; run them on an otherwise idle machine."""
