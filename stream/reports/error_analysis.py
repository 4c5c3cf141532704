"""Renders the users, items and days with the lowest hit ratio, and the most common prediction error of each."""

import polars as pl

from ..metrics.intervals import MIN_TARGET_COUNT
from .document import render_paragraph, render_section, render_table

_MAX_LISTED_GROUPS = 8
_MAX_HIT_RANK = 5


def _find_most_common_miss(targets: pl.DataFrame) -> tuple[str | None, str | None, int | None]:
    """Return (actual item, top-ranked item, count) of the most common miss in `targets`, or Nones if there is none."""
    misses = targets.filter(~pl.col("is_hit"))
    if misses.is_empty():
        return None, None, None
    pair_counts = misses.group_by("item", "top_item", maintain_order=True).len()
    actual_item, top_item, count = pair_counts.sort("len", descending=True, maintain_order=True).row(0)
    return actual_item, top_item or "an empty list", count


def _render_worst_groups(targets: pl.DataFrame, group_column: str, *, show_names: bool) -> list[str]:
    """Group `targets` by `group_column`, and render the range of the hit ratios and a table of the lowest."""
    groups = (
        targets.group_by(group_column, maintain_order=True)
        .agg(target_count=pl.len(), miss_count=(~pl.col("is_hit")).sum())
        .filter(pl.col("target_count") >= MIN_TARGET_COUNT)
        .with_columns(hit_ratio=1 - pl.col("miss_count") / pl.col("target_count"))
    )
    if len(groups) < 2:
        return [render_paragraph(f"There are not two {group_column}s with {MIN_TARGET_COUNT} targets to compare.")]

    # When grouping by item, the missed item is already in the first column.
    has_item_column = group_column != "item"
    item_header = ["commonest miss"] if has_item_column else []
    header = [group_column, "targets", "misses", "HR@5", *item_header, "listed first instead", "times"]
    rows = []
    worst_groups = groups.sort("hit_ratio", maintain_order=True).head(_MAX_LISTED_GROUPS)
    for position, (name, target_count, miss_count, hit_ratio) in enumerate(worst_groups.rows(), 1):
        actual_item, top_item, count = _find_most_common_miss(targets.filter(pl.col(group_column) == name))
        label = name if show_names else f"{group_column} {position}"
        item_cells = [actual_item] if has_item_column else []
        rows.append([label, target_count, miss_count, hit_ratio, *item_cells, top_item, count])

    minimum, median, maximum = (groups["hit_ratio"].quantile(quantile, "linear") for quantile in (0, 0.5, 1))
    summary = (
        f"Among the {len(groups):,} {group_column}s with at least {MIN_TARGET_COUNT} targets, "
        f"HR@5 runs from {minimum:.2f} to {maximum:.2f}, with a median of {median:.2f}."
    )
    if not show_names:
        summary += " Give --show-users to name them."
    return [render_paragraph(summary), render_table(header, rows)]


def render_error_analysis_sections(targets: pl.DataFrame, *, show_users: bool) -> list[str]:
    """Return one HTML section each for users, items and days. A miss is a target outside the primary model's top five.

    Parameters
    ----------
    targets
        The result of `PrequentialEvaluation.build_target_frame`.
    show_users
        Whether to show user ids. Otherwise users are numbered.
    """
    targets = targets.select(
        "user",
        "item",
        day=pl.from_epoch(pl.col("ts").cast(pl.Int64)).dt.date().cast(pl.String),
        is_hit=pl.col("rank").le(_MAX_HIT_RANK).fill_null(False),
        top_item=pl.col("list").list.first(),
    )
    sections = []
    for group_column in ("user", "item", "day"):
        fragments = _render_worst_groups(targets, group_column, show_names=show_users or group_column != "user")
        sections.append(render_section(f"The worst {group_column}s", "", *fragments))
    return sections
