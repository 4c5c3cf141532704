"""Print the tables of docs/figures.md for a directory of event logs. Requires Linux, Java, Maven and all extras."""

import argparse
import tempfile
from pathlib import Path

from . import (
    accuracy,
    faults,
    fuzzing,
    http_requests,
    ingest_lookup,
    invalid_records,
    lookup,
    many_users,
    memory,
    published,
    repartition,
    speed,
    streaming,
    traffic,
)
from .common import BenchmarkContext

BENCHMARKS = {
    "accuracy": accuracy.benchmark_accuracy,
    "ablation": accuracy.benchmark_ablation,
    "drift": accuracy.benchmark_drift_recovery,
    "neural": accuracy.benchmark_neural_retraining,
    "irregular-traffic": traffic.benchmark_irregular_traffic,
    "partitions": accuracy.benchmark_partition_accuracy,
    "signals": accuracy.benchmark_signal_noise,
    "published-splits": published.benchmark_published_splits,
    "request-accuracy": http_requests.benchmark_request_accuracy,
    "rename-alias": http_requests.benchmark_rename_and_alias,
    "predict-latency": http_requests.benchmark_predict_latency,
    "models": speed.benchmark_models,
    "interfaces": speed.benchmark_interfaces,
    "file-formats": speed.benchmark_file_formats,
    "input-scaling": speed.benchmark_input_scaling,
    "cpu-scaling": speed.benchmark_cpu_scaling,
    "small-preset": memory.benchmark_small_preset,
    "memory": memory.benchmark_memory,
    "many-users": many_users.benchmark_many_users,
    "checkpoints": many_users.benchmark_checkpoints,
    "kafka": streaming.benchmark_kafka,
    "ingest-lookup": ingest_lookup.benchmark_ingest_and_lookup,
    "lookup-table": lookup.benchmark_lookup_table,
    "repartition": repartition.benchmark_repartition,
    "faults": faults.benchmark_faults,
    "failover": faults.benchmark_failover,
    "invalid-records": invalid_records.benchmark_invalid_records,
    "fuzz": fuzzing.benchmark_fuzzer,
}


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("dataset_directory", type=Path, help="a directory of event logs")
    parser.add_argument(
        "--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), help="the benchmarks to run (default: all)"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(arguments.dataset_directory, Path(temporary_directory))
        for name in arguments.only:
            BENCHMARKS[name](context)


if __name__ == "__main__":
    main()
