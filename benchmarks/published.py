"""Accuracy on the train/test splits of published papers.

The splits are Parquet files with the columns `split` and `scored`, in a directory `published` next to the datasets.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from nextapp.stream.datasets.frames import read_dataset_from_frame
from nextapp.stream.evaluation.prequential import PrequentialEvaluation
from nextapp.stream.metrics.accuracy import GAINS_BY_METRIC
from nextapp.stream.settings import EngineSettings, InputSettings

from .common import (
    BenchmarkContext,
    print_table,
)

_METRICS = ("hr@1", "hr@10", "hr@20", "mrr@20")
_TEST_PHASES = {"learning": {}, "shared frozen": {"should_update_shared": False}, "all frozen": {"should_learn": False}}


def _compute_scored_ranks(path: Path, test_phase: dict[str, bool]) -> dict[str, np.ndarray]:
    """Return the ranks of the scored rows by evaluation mode. `test_phase` is passed to `set_phase` for test rows."""
    frame = pl.read_parquet(path).sort("ts", maintain_order=True)
    settings = EngineSettings(repeats="keep", session_gap=86400.0)
    dataset = read_dataset_from_frame(frame.drop("split", "scored"), InputSettings(), settings)
    evaluation = PrequentialEvaluation(dataset, settings)
    is_test = frame["split"] == "test"
    indexed_frame = frame.with_row_index()
    # Without a test phase, the engine needs no phase change between runs of training rows and of test rows.
    chunks = [indexed_frame]
    if test_phase:
        chunks = [chunk for _, chunk in indexed_frame.group_by(is_test.rle_id(), maintain_order=True)]
    for chunk in chunks:
        start_index = chunk["index"][0]
        end_index = chunk["index"][-1] + 1
        phase = test_phase if is_test[start_index] else {}
        evaluation.engines[0].set_phase(**phase)
        for batch in dataset.slice_rows(start_index, end_index).iter_batches():
            evaluation.process_batch(batch)
    is_scored = frame["scored"].to_numpy()
    model_index = evaluation.model_names.index(evaluation.primary_model_name)
    published_ranks = np.where(evaluation.is_target, evaluation.ranks[:, model_index], 0)
    return {"published": published_ranks[is_scored], "on-request": evaluation.request_ranks[is_scored]}


def benchmark_published_splits(context: BenchmarkContext) -> None:
    """Print the accuracy on each split, with and without learning from the test rows."""

    def generate_rows() -> Iterator[list[Any]]:
        for path in sorted((context.dataset_directory.parent / "published").glob("*.parquet")):
            for phase_label, test_phase in _TEST_PHASES.items():
                for mode, ranks in _compute_scored_ranks(path, test_phase).items():
                    if mode == "published" or not path.stem.startswith("session"):
                        values = [float(GAINS_BY_METRIC[metric][ranks].mean()) for metric in _METRICS]
                        yield [path.stem, mode, phase_label, *values]

    print_table("Published splits", ["", "mode", "test part", *map(str.upper, _METRICS)], generate_rows())
