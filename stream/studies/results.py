"""The result of an experiment, and its conversion to a table, to JSON and to an HTML report."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..metrics.intervals import MIN_TARGET_COUNT, ClusteredSample, Estimate
from ..reports import document
from ..reports.document import ChartSeries
from ..reports.formatting import describe_difference, format_cell, format_metric_name, is_builtin_model
from ..settings import SettingsGroup

BASELINE_MODEL_NAME = "frequent"


class PaperReference(NamedTuple):
    """The paper that a study reproduces, with the protocol summary and glossary entries for its report."""

    citation: str
    protocol_description: str
    term_definitions: Mapping[str, str]


class Experiment(NamedTuple):
    """The first three fields of an `ExperimentResult`, which are known before the experiment runs."""

    name: str
    title: str
    question: str


class ExperimentResult(NamedTuple):
    """The result of one experiment.

    Attributes
    ----------
    name
        The key of the result in the JSON output.
    title, question
        The heading and the introduction of its section in the report.
    answer
        The conclusion, or the reason that there is none.
    target_count
        The number of evaluated targets, or 0 if the experiment has none.
    rows
        The table, by model or variant and then by column.
    series, chart_options
        The arguments of `render_chart`. There is no chart without `series`.
    scope_description
        The caption's text after the target count.
    """

    name: str
    title: str
    question: str
    answer: str
    target_count: int = 0
    rows: Mapping[str, Mapping[str, Any]] = {}
    series: ChartSeries | None = None
    chart_options: Mapping[str, Any] = {}
    scope_description: str = ""

    @property
    def has_results(self) -> bool:
        """Whether there is a table and, if it is based on targets, at least `MIN_TARGET_COUNT` of them."""
        has_too_few_targets = 0 < self.target_count < MIN_TARGET_COUNT
        return bool(self.rows) and not has_too_few_targets

    @property
    def caption(self) -> str:
        """The text below the table, which is empty without targets."""
        if not self.target_count:
            return ""
        return f"{self.target_count:,} targets. {self.scope_description}".strip()

    @property
    def header_and_rows(self) -> tuple[list[str], list[list[Any]]]:
        """The table for display. A cell that a row lacks is None."""
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        header = ["", *map(format_metric_name, columns)]
        rows = [[name, *(_to_table_cell(row.get(column)) for column in columns)] for name, row in self.rows.items()]
        return header, rows

    def to_json_object(self) -> dict[str, Any]:
        """Return the result for JSON output, with point estimates in `rows` and their bounds in `intervals`."""
        values = {}
        intervals = {}
        for name, row in self.rows.items():
            estimates = {column: cell for column, cell in row.items() if isinstance(cell, Estimate)}
            values[name] = dict(row) | {column: estimate.value for column, estimate in estimates.items()}
            intervals[name] = {
                column: (estimate.low, estimate.high)
                for column, estimate in estimates.items()
                if estimate.low is not None
            }
        return {
            "title": self.title,
            "question": self.question,
            "answer": self.answer,
            "targets": self.target_count,
            "series": self.series,
            "rows": values,
            "intervals": intervals,
        }


def _to_table_cell(value: Any) -> Any:
    """Wrap a float in an `Estimate`, so that it is displayed with the same precision as values with intervals."""
    return Estimate(value) if isinstance(value, float) else value


def describe_insufficient_targets(target_count: int, advice: str = "It takes a longer log.") -> str:
    """Return the answer of an experiment whose `target_count` is too low, followed by `advice`."""
    return f"This log gives {target_count} of the {MIN_TARGET_COUNT} targets that an answer needs. {advice}"


def describe_best_model(sample: ClusteredSample, gains: Mapping[str, np.ndarray], metric: str) -> str:
    """Compare the best model with the second best and with the baseline.

    `gains` has each model's value of `metric` for each target of `sample`.
    """
    best_name, *other_names = sorted(gains, key=lambda name: -sample.estimate_mean(gains[name]).value)
    compared_names = other_names[:1]
    if BASELINE_MODEL_NAME in other_names[1:]:
        compared_names.append(BASELINE_MODEL_NAME)
    comparisons = []
    for name in compared_names:
        label = f"the baseline {name}" if name == BASELINE_MODEL_NAME else name
        difference = sample.estimate_paired_difference(gains[best_name], gains[name])
        comparisons.append(describe_difference(difference).replace("{}", label))
    best_value = format_cell(sample.estimate_mean(gains[best_name]))
    return f"{best_name} has the best {format_metric_name(metric)}, {best_value}. It is {', and '.join(comparisons)}."


def _render_result_section(result: ExperimentResult) -> str:
    chart = document.render_chart(result.series, **result.chart_options) if result.series else ""
    header, rows = result.header_and_rows
    return document.render_section(
        result.title,
        result.question,
        document.render_conclusion(result.answer),
        chart,
        document.render_table(header, rows, primary_model_name=""),
        document.render_paragraph(result.caption),
    )


def _render_unanswered_section(results: Iterable[ExperimentResult]) -> str:
    """List the titles of `results`, grouped by the reason that they have no answer."""
    titles_by_reason: dict[str, list[str]] = {}
    for result in results:
        titles_by_reason.setdefault(result.answer, []).append(result.title)
    definitions = {"; ".join(titles): reason for reason, titles in titles_by_reason.items()}
    return document.render_section("Not answered", "", document.render_definition_list(definitions))


def write_study_report(
    results: Sequence[ExperimentResult],
    path: str,
    title: str,
    subtitle: str,
    paper: PaperReference,
    settings_groups: Iterable[SettingsGroup],
) -> None:
    """Write the HTML report of `results` to `path`, under `title` and `subtitle`.

    `paper` provides the introduction and the glossary entries. `settings_groups` are listed at the end.
    """
    introduction = f"The experiments of {paper.citation}, on this log. {paper.protocol_description}"
    fragments = [document.render_paragraph(introduction)]
    answered_results = [result for result in results if result.has_results]
    unanswered_results = [result for result in results if not result.has_results]
    if answered_results:
        fragments.extend(map(_render_result_section, answered_results))
        if unanswered_results:
            fragments.append(_render_unanswered_section(unanswered_results))
        row_names = dict.fromkeys(name for result in answered_results for name in result.rows)
        model_names = filter(is_builtin_model, row_names)
        fragments.append(document.render_glossary(fragments, model_names, paper.term_definitions))
    else:
        fragments.append(document.render_conclusion(results[0].answer))
    fragments.append(document.render_settings_section(settings_groups))
    document.write_html_document(path, title, subtitle, fragments)
