"""A long run of the decoder fuzzer."""

import collections

from tests.support.fuzzing import run_fuzzer

from .common import (
    BenchmarkContext,
    print_table,
)


def benchmark_fuzzer(context: BenchmarkContext, record_count: int = 1_000_000) -> None:
    """Print the number of rejected records and internal errors of each decoder for `record_count` fuzzed records."""
    report = run_fuzzer(record_count, ingest_every=20)
    error_counts = collections.Counter(decoder for decoder, _, _ in report.internal_errors)
    print_table(
        "Fuzzed records, with no uncaught exception",
        ["decoder", "records", "rejected", "internal errors"],
        ([name, count, report.reject_counts[name], error_counts[name]] for name, count in report.record_counts.items()),
    )
