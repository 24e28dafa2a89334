"""Benchmarks. Each times its methods in turns within one run, and reports ratios."""
