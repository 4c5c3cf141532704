"""A short run of the fuzzer that the benchmarks run on a million records."""

from support.fuzzing import run_fuzzer

CONTROL_OUTCOMES = ("query", "signal", "shown", "alias", "folded", "forget", "forgotten", "edit", "model")


def test_fuzzed_records_raise_no_internal_error():
    report = run_fuzzer(6000, ingest_every=3)
    assert report.internal_errors == []
    # The run is meaningful only if it covers the rejection path of each decoder and every control message.
    assert all(report.reject_counts[decoder_name] > 0 for decoder_name in report.record_counts)
    assert [outcome for outcome in CONTROL_OUTCOMES if not report.engine_outcomes[outcome]] == []
