"""Prequential evaluation of a dataset, its summary, and the paired comparison of two evaluations."""
