"""Benchmarks. Run `python -m benchmarks DATASET_DIRECTORY` from the repository root."""
