"""Columns and date formats are inferred correctly, or the ambiguity is reported with the flag that resolves it."""

import csv
import json
from pathlib import Path

import pytest
from nextapp.stream.errors import NextappError
from nextapp.stream.wire.times import format_iso_timestamp
from support.dataset_files import SAMPLE_EVENTS
from support.logs import SAMPLE_TIMESTAMP, format_csv, get_event_tuples, read_dataset_content
from support.paths import FIXTURES_DIRECTORY

INPUTS_DIRECTORY = FIXTURES_DIRECTORY / "inputs"
EXPECTED_BY_FILE = json.loads((INPUTS_DIRECTORY / "expected.json").read_text())


def read_items_by_user(path):
    items_by_user = {}
    for row in csv.DictReader(Path(path).read_text().splitlines()):
        items_by_user.setdefault(row["user"], []).append(row["item"])
    return items_by_user


@pytest.mark.parametrize("file_name", EXPECTED_BY_FILE)
def test_ambiguous_file_is_read_correctly_or_reported(file_name, run_cli):
    expected = EXPECTED_BY_FILE[file_name]
    result = run_cli("inspect", INPUTS_DIRECTORY / file_name, *expected["flags"], "--json", "--write", "clean.csv")
    if result.exit_code:
        error_fragments = expected.get("refusal_contains") or expected["or_refusal_contains"]
        assert all(fragment in result.error_line for fragment in error_fragments)
    elif "or_warning_contains" in expected:
        warning_text = " ".join(result.json_output["warnings"])
        assert all(fragment in warning_text for fragment in expected["or_warning_contains"])
    else:
        actual = result.json_output | {"order": read_items_by_user("clean.csv")}
        keys = expected.keys() & {"events", "users", "items", "first", "learned", "order"}
        assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}
        assert "events" in keys


def format_shop_csv(*header):
    """Return a CSV with `header` whose columns are a user, a time, a product and an action."""
    rows = [(index % 3, SAMPLE_TIMESTAMP + index, f"p{index % 7}", ["view", "cart"][index % 2]) for index in range(30)]
    return format_csv(rows, header)


def test_item_column_is_selected_by_its_values():
    dataset = read_dataset_content(format_shop_csv("user", "time", "product_id", "event_type"))
    _, _, first_item = get_event_tuples(dataset)[0]
    assert first_item == "p0"


def test_ambiguous_item_column_raises():
    with pytest.raises(NextappError, match=r"event_type or listing_ref.*--item-column"):
        read_dataset_content(format_shop_csv("user", "time", "listing_ref", "event_type"))


def test_unrecognized_item_and_user_columns_are_both_reported():
    with pytest.raises(NextappError, match=r"--item-column.*kunde.*--user-column"):
        read_dataset_content(format_shop_csv("kunde", "time", "artikel", "art"))


def test_user_column_none_uses_the_file_name_as_user_id():
    dataset = read_dataset_content(format_shop_csv("kunde", "time", "app", "art"), user_column="none")
    assert {user for user, _, _ in get_event_tuples(dataset)} == {"log"}


def test_attribute_columns_are_not_reported_as_user_columns():
    rows = [(SAMPLE_TIMESTAMP + index, f"a{index % 4}", f"kind {index % 2}", index % 3 + 0.5) for index in range(30)]
    assert len(read_dataset_content(format_csv(rows, ["time", "app", "x", "y"]))) == 30


def test_column_settings_accept_a_name_in_any_case_or_a_position():
    content = format_csv(SAMPLE_EVENTS, ["a", "b", "c"])
    dataset = read_dataset_content(content, user_column="a", time_column="2", item_column="C")
    assert get_event_tuples(dataset) == SAMPLE_EVENTS


@pytest.mark.parametrize(("setting", "expected_date"), [("day_first", "2020-02-01"), ("month_first", "2020-01-02")])
def test_date_order_setting_resolves_an_ambiguous_date(setting, expected_date):
    dataset = read_dataset_content("user,ts,item\nu,01/02/2020 10:00,a\n", **{setting: True})
    _, timestamp, _ = get_event_tuples(dataset)[0]
    assert format_iso_timestamp(timestamp).startswith(expected_date)
