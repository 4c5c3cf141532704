"""Renders tiles, tables, charts and sections as HTML, and writes them to a self-contained file.

All text is escaped in this module. Only parameters that are documented as HTML are inserted unchanged.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.metadata import version
from typing import Any

import msgspec

from ...models.registry import BASELINES
from ..datasets.dataset import ReadStatistics
from ..datasets.export import open_output_file
from ..metrics.intervals import Estimate
from ..settings import SettingsGroup
from .assets import read_asset
from .formatting import describe_models, find_term_definitions, format_cell, format_estimate_parts, format_metric_name

ChartSeries = Mapping[str, Sequence[Sequence[Any]]]
"""The points of each series by name: (x, y), or (x, y, label) in a scatter plot. A y of None breaks the line."""

_MAX_UNWRAPPED_CELL_LENGTH = 18
_MAX_LISTED_FILES = 20
_BASELINE_TAG_HTML = ' <span class="tag">baseline</span>'


def _render_cell(value: Any, suffix_html: str = "") -> str:
    class_attribute = ""
    if isinstance(value, Estimate):
        point_estimate, interval = format_estimate_parts(value)
        content = f"{point_estimate} <small>{interval}</small>"
    elif isinstance(value, str):
        class_attribute = ' class="text prose"' if len(value) > _MAX_UNWRAPPED_CELL_LENGTH else ' class="text"'
        content = escape(value)
    elif isinstance(value, float):
        content = f"{value:.3f}"
    else:
        content = format_cell(value)
    return f"<td{class_attribute}>{content}{suffix_html}</td>"


def _render_row(row: Sequence[Any], primary_model_name: str | None) -> str:
    label, *values = row
    is_baseline = primary_model_name is not None and label in BASELINES
    label_cell = _render_cell(label, _BASELINE_TAG_HTML if is_baseline else "")
    class_name = "lead" if label == primary_model_name else ""
    return f'<tr class="{class_name}">{label_cell}{"".join(map(_render_cell, values))}</tr>'


def render_table(header: Sequence[str], rows: Sequence[Sequence[Any]], primary_model_name: str | None = None) -> str:
    """Render a table.

    Parameters
    ----------
    header
        The column names.
    rows
        The cell values: strings, numbers, estimates or None.
    primary_model_name
        If not None, the first column contains model names. Baselines are tagged, and this model is highlighted.
    """
    header_cells = []
    for column_index, name in enumerate(header):
        class_name = "text" if any(isinstance(row[column_index], str) for row in rows) else ""
        header_cells.append(f'<th class="{class_name}">{escape(format_metric_name(name))}</th>')
    body = "".join(_render_row(row, primary_model_name) for row in rows)
    return f'<div class="scroll" tabindex="0"><table><tr>{"".join(header_cells)}</tr>{body}</table></div>'


def render_chart(series: ChartSeries, **options: Any) -> str:
    """Render an element in which charts.js draws `series`. `options` are the `ChartOptions` of charts.js."""
    series_list = [{"name": name, "points": points} for name, points in series.items()]
    chart_json = msgspec.json.encode([series_list, {"legend": True, "baselines": BASELINES, **options}]).decode()
    return f'<div class="chart" data-chart="{escape(chart_json)}"></div>'


def render_tiles(values: Mapping[str, Any]) -> str:
    """Render a row of tiles, one for each label and value in `values`."""
    tiles = "".join(
        f'<div class="tile"><b>{escape(format_cell(value))}</b><span>{escape(label)}</span></div>'
        for label, value in values.items()
    )
    return f'<div class="tiles">{tiles}</div>'


def render_conclusion(text: str) -> str:
    """Render `text` as an emphasized paragraph."""
    return f'<p class="answer">{escape(text)}</p>'


def render_paragraph(text: str) -> str:
    """Render `text` as a paragraph."""
    return f"<p>{escape(text)}</p>"


def render_section(title: str, description: str, *fragments: str) -> str:
    """Render a section with the heading `title`, a `description` that may be empty, and the HTML `fragments`."""
    description_html = render_paragraph(description) if description else ""
    return f"<section><h2>{escape(title)}</h2>{description_html}{''.join(fragments)}</section>"


def render_definition_list(definitions: Mapping[str, str]) -> str:
    """Render `definitions`, which maps each term to its definition."""
    entries = "".join(f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in definitions.items())
    return f"<dl>{entries}</dl>"


def render_glossary(
    fragments: Sequence[str], model_names: Iterable[str], extra_definitions: Mapping[str, str] | None = None
) -> str:
    """Render a section that defines the terms used in the HTML `fragments`, `extra_definitions` and `model_names`."""
    definitions = {
        **find_term_definitions("".join(fragments)),
        **(extra_definitions or {}),
        **describe_models(model_names),
    }
    return render_section("What the words mean", "", render_definition_list(definitions))


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {msgspec.json.encode(value).decode()}" for name, value in settings.items())


def render_settings_section(
    settings_groups: Iterable[SettingsGroup], model_options: Mapping[str, Mapping[str, Any]] | None = None
) -> str:
    """Render a section with the changed and the default values of `settings_groups`, and `model_options` by model."""
    changed_settings = {}
    default_settings = {}
    for group in settings_groups:
        defaults = type(group)()
        for name, value in msgspec.structs.asdict(group).items():
            if value == getattr(defaults, name):
                default_settings[name] = value
            else:
                changed_settings[name] = value

    definitions = {
        "changed": _format_settings(changed_settings) or "nothing",
        "at their defaults": _format_settings({name: value for name, value in default_settings.items() if value}),
    }
    for model_name, options in (model_options or {}).items():
        definitions[model_name] = ", ".join(f"{name} = {value}" for name, value in options.items())
    description = f"nextapp {version('nextapp')}. What is not named is off or empty."
    return render_section("Settings", description, render_definition_list(definitions))


def describe_input_files(statistics: ReadStatistics, *, show_users: bool = False) -> str:
    """Return the names of the files in `statistics`, or only their count.

    A dataset with several files often has one per user, named after the user. The names of several files are
    therefore returned only with `show_users`.
    """
    file_names = list(statistics.column_mappings)
    if show_users or len(file_names) == 1:
        return ", ".join(file_names[:_MAX_LISTED_FILES])
    return f"{len(file_names):,} files"


def write_html_document(path: str, title: str, subtitle: str, fragments: Sequence[str]) -> None:
    """Write a page with `title`, `subtitle` and the HTML `fragments` to `path`.

    Styles and scripts are inlined. The content security policy allows only that script, and no network requests.
    """
    script = read_asset("dom.js") + read_asset("charts.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'unsafe-inline'; img-src data:"
    body = "\n".join(fragments)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{read_asset('style.css')}</style><script>{script}</script>"
        f'<body class="report"><header><h1>{escape(title)}</h1><span>{escape(subtitle)}</span></header>'
        f"{body}</body></html>\n"
    )
    with open_output_file(path) as file:
        file.write(page.encode(errors="replace"))
