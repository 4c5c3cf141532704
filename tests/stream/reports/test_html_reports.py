"""The HTML reports of `nextapp evaluate` and `nextapp study`."""

import csv
import html
import random
import re
import subprocess
from pathlib import Path

import pytest
from nextapp.stream import evaluate
from support.browser import (
    FORMULA_INJECTION_TEXT,
    SCRIPT_INJECTION_TEXT,
    find_overflowing_elements,
    fits_mobile_viewport,
    write_injection_dataset,
)
from support.commands import generate_events, require_dependencies, write_messages
from support.engines import make_event

SECONDS_PER_DAY = 86400


def extract_text(path):
    """Return the text of the HTML file at `path`, without tags, scripts and styles."""
    return html.unescape(re.sub(r"<(script|style)>.*?</\1>|<[^>]*>", " ", Path(path).read_text(), flags=re.DOTALL))


def assert_screen_layout_matches(page, summary):
    blend_metrics = summary["models"]["blend"]
    assert f"{blend_metrics['hr@5']:.1%} of {summary['targets']:,}" in page.text_content(".answer")
    assert "the best baseline, the user's" in page.text_content(".answer")
    assert page.locator(".chart > svg").count() == 3
    assert {SCRIPT_INJECTION_TEXT, FORMULA_INJECTION_TEXT} <= set(page.locator("td").all_text_contents())
    mrr, lower_bound, _, upper_bound = page.locator("tr.lead td").nth(4).text_content().split()
    assert float(mrr) == round(blend_metrics["mrr@10"], 3)
    assert float(lower_bound) < float(mrr) < float(upper_bound)
    assert fits_mobile_viewport(page)


def assert_print_layout_matches(page, summary):
    page.pdf(path="report.pdf")
    pdf_text = subprocess.check_output(["pdftotext", "-layout", "report.pdf", "-"], text=True)
    nonempty_splits = [split for split in summary["splits"].values() if split["targets"]]
    assert all(f"{split['models']['ct']['mrr@10']:.3f}" in pdf_text for split in nonempty_splits)

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 720, "height": 800})
    assert find_overflowing_elements(page, "td") == []
    legend_paths = page.locator(".legend").first.locator("path")
    assert len(set(legend_paths.evaluate_all("paths => paths.map(path => path.style.stroke)"))) == 10


def assert_ranks_file_matches(path, summary):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    # A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
    assert {f"'{FORMULA_INJECTION_TEXT}", SCRIPT_INJECTION_TEXT} <= {row["item"] for row in rows}
    assert {row["user"] for row in rows} == {"'@other", SCRIPT_INJECTION_TEXT}
    assert sum(row["blend"] == "1" for row in rows) / len(rows) == summary["models"]["blend"]["hr@1"]


def test_report_and_ranks_file_match_the_summary_and_escape_names(page, run_cli):
    require_dependencies("pdftotext")
    dataset_path = write_injection_dataset(3000)
    summary = run_cli("evaluate", dataset_path, "--report", "report.html", "--ranks", "ranks.csv", "--json").json_output
    page.goto(Path("report.html").absolute().as_uri())
    assert_screen_layout_matches(page, summary)
    assert_print_layout_matches(page, summary)
    assert_ranks_file_matches("ranks.csv", summary)


@pytest.fixture
def two_user_dataset_path():
    """A predictable user on days 0, 1 and 90, and a random user on day 90."""
    rng = random.Random(0)
    events = [
        make_event("steady", day * SECONDS_PER_DAY + index, "ab"[index % 2])
        for day in (0, 1, 90)
        for index in range(60)
    ]
    events += [make_event("erratic", 90 * SECONDS_PER_DAY + index, rng.randrange(99)) for index in range(60)]
    return write_messages("log.jsonl", events)


def test_report_lists_settings_and_omits_user_ids_by_default(two_user_dataset_path):
    evaluate(two_user_dataset_path, report="report.html", drop="x*", partitions=2, unshared=True)
    assert "erratic" not in Path("report.html").read_text()
    report_text = extract_text("report.html")
    assert all(setting in report_text for setting in ('drop = ["x*"]', "partitions = 2", "unshared = true"))


def test_report_with_show_users_identifies_the_worst_user_and_day(page, two_user_dataset_path):
    report_path = Path("report.html")
    evaluate(two_user_dataset_path, report=report_path, show_users=True)
    page.goto(report_path.absolute().as_uri())
    assert page.locator("section:has-text('The worst users') td").first.text_content() == "erratic"
    assert page.locator("section:has-text('The worst days') td").first.text_content() == "2020-12-12"

    # The days without events split the daily series into two subpaths.
    daily_chart = page.locator(".chart").nth(2)
    assert daily_chart.locator("path.series").last.get_attribute("d").count("M") == 2
    learning_curve_chart = page.locator(".chart").nth(1)
    learning_curve_chart.press("Home")
    assert learning_curve_chart.locator(".tip").evaluate("tooltip => tooltip.firstChild.data") == "1"


@pytest.mark.parametrize("event_count", [1, 3, 25])
@pytest.mark.parametrize(
    "arguments",
    [("evaluate", "--report", "out.html"), ("study", "wime", "--out", "out"), ("study", "thesis", "--out", "out")],
)
def test_report_of_a_tiny_dataset_states_the_minimum_size_instead_of_metrics(event_count, arguments, run_cli):
    result = run_cli(*arguments, write_messages("log.jsonl", generate_events(event_count, user_count=1)))
    assert result.exit_code == 0
    report_text = extract_text("out.html")
    assert not re.search(r"\bnan\b", result.stdout + report_text, re.IGNORECASE)
    assert Path("out.html").read_text().count('class="answer"') == 1
    assert "30" in report_text
    assert "MRR" not in report_text


def test_study_report_covers_the_selected_models_cites_the_paper_and_defines_terms(run_cli):
    dataset_path = write_messages("log.jsonl", generate_events(900, 2))
    results = run_cli("study", "wime", dataset_path, "--models", "ct", "--json").json_output
    category_result = results["category"]
    assert list(category_result["rows"]) == ["recent", "frequent", "ct"]
    lower_bound, upper_bound = category_result["intervals"]["ct"]["hr@1"]
    assert lower_bound < category_result["rows"]["ct"]["hr@1"] < upper_bound
    assert "ahead of the baseline frequent" in results["daily"]["answer"]
    report_text = extract_text("study-wime.html")
    assert all(fragment in report_text for fragment in ("Changmai", "Hit ratio:", "Context tree", "None of --models"))
