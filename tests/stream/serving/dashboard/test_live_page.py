"""The dashboard page, in a browser.

Each test closes the page before its server stops, so that the page's polling requests do not fail.
"""

import random
import re
import signal
from pathlib import Path

from nextapp.stream.wire.messages import Message
from support.browser import (
    FORMULA_INJECTION_TEXT,
    SCRIPT_INJECTION_TEXT,
    find_overflowing_elements,
    fits_mobile_viewport,
    wait_for_refreshes,
    write_injection_dataset,
)
from support.commands import generate_events
from support.dashboard_server import run_dashboard_server
from support.engines import BASE_TIMESTAMP, make_event

from deploy.processes import ServiceProcess, fetch_url

SECONDS_PER_DAY = 86400


def get_tooltip_text(page, chart_selector):
    return page.locator(f"{chart_selector} .tip:visible").text_content()


def assert_hover_focus_and_selection_persist(page):
    page.get_by_role("button", name="MRR@10").click()
    page.locator("#accuracy").hover()
    page.locator("#words dd").first.evaluate("node => getSelection().selectAllChildren(node)")
    wait_for_refreshes(page, 3)
    assert "blend 0." in get_tooltip_text(page, "#accuracy")
    assert page.evaluate("document.activeElement.textContent") == "MRR@10"
    assert page.text_content("#figures [aria-pressed=true]") == "MRR@10"
    assert "judged" in page.evaluate("getSelection().toString()")


def assert_keyboard_and_touch_tooltips_persist(page):
    page.mouse.move(0, 0)
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    tooltip_text = get_tooltip_text(page, "#accuracy")
    wait_for_refreshes(page, 3)
    assert get_tooltip_text(page, "#accuracy") == tooltip_text

    page.locator("#throughput").tap()
    wait_for_refreshes(page, 1)
    assert "throughput" in get_tooltip_text(page, "#throughput")


def assert_item_names_are_escaped(page):
    assert {SCRIPT_INJECTION_TEXT, FORMULA_INJECTION_TEXT} <= set(page.locator("#events .opened").all_text_contents())
    assert page.locator("img").count() == 0


def assert_layout_fits_viewports(page):
    assert find_overflowing_elements(page, "#following span") == []
    assert fits_mobile_viewport(page)
    assert find_overflowing_elements(page, "#following span, #leaderboard td") == []


def test_page_renders_live_data_and_interaction_state_persists_across_refreshes(page, tmp_path):
    arguments = ["demo", write_injection_dataset(20_000), "--rate", 200]
    with ServiceProcess(arguments, tmp_path).wait_until_ready() as demo:
        page.goto(demo.url)
        page.expect("#accuracy path.series >> nth=-1").to_have_attribute("d", re.compile("(.*h0){3}"))
        assert page.locator("#accuracy path.series").count() == page.locator("#leaderboard .swatch").count() == 10
        assert_hover_focus_and_selection_persist(page)
        assert_keyboard_and_touch_tooltips_persist(page)
        assert_item_names_are_escaped(page)

        baseline_paths = page.locator("#leaderboard td:has(.tag) path")
        assert len(set(baseline_paths.evaluate_all("paths => paths.map(path => path.style.stroke)"))) == 2
        assert re.search(r"last [\d,]+ targets", page.text_content("#tiles"))
        assert_layout_fits_viewports(page)
        page.close()


def generate_daily_routine(user_id):
    """Return 100 events of `user_id` over 120 days: `news` at 08:00 and `film` at 20:00 UTC."""
    schedule = [(day, hour, item) for day in range(120) for hour, item in [(8, "news"), (20, "film")]]
    midnight_offset = -(BASE_TIMESTAMP % SECONDS_PER_DAY)
    return [
        make_event(user_id, midnight_offset + (day - 80) * SECONDS_PER_DAY + hour * 3600, item)
        for day, hour, item in sorted(random.Random(0).sample(schedule, 100))
    ]


def test_user_can_be_searched_selected_and_queried_by_time(page):
    user_id = "ada lovelace"
    other_events = [
        make_event(f"u{index // 2}", 50 * SECONDS_PER_DAY + index, f"item {index % 2}") for index in range(1000)
    ]
    with run_dashboard_server() as (url, worker):
        # The search finds a user who is not in memory.
        worker.process_messages(generate_daily_routine(user_id) + other_events)
        worker.engine._user_cache.unload_users([user_id])
        page.goto(url)
        page.fill("#find", "ada")
        page.click(f"#found a:text('{user_id}')")
        page.expect("#events").to_contain_text("Its list was not kept.")

        # The selection and its activity persist through other users' events and a reload.
        alert = Message("signal", user_id, BASE_TIMESTAMP + 41.0 * SECONDS_PER_DAY, "news", name="alert")
        worker.process_messages([alert, make_event(user_id, 41 * SECONDS_PER_DAY + 5, "news")])
        worker.process_messages([make_event(event.user, 51 * SECONDS_PER_DAY, "item 3") for event in other_events])
        page.reload()
        page.expect("#user").to_have_text(user_id)
        page.expect("#events .signal").to_contain_text("alert for news")
        assert page.locator("#events .event:has(.good) .chip.hit").all_text_contents() == ["news"]

        # The prediction depends on the requested time of day.
        for time_of_day, expected_item in (("08:00", "news"), ("20:00", "film")):
            page.fill("#at", time_of_day)
            page.expect("#when").to_contain_text(time_of_day)
            assert page.locator("#next .next span").first.text_content() == expected_item
        assert "usual at this hour" in page.text_content("#next")

        # Selecting an unknown user clears the previous user's prediction.
        page.goto(f"{url}/#user=nobody")
        page.expect("#events").to_have_text("This process holds no such user.")
        assert page.text_content("#user") == "nobody"
        assert page.text_content("#next") == ""
        page.close()


def test_page_shows_connection_status_and_recovers_after_a_restart(page, tmp_path):
    dataset_path = write_injection_dataset(300)
    invalid_row = '{"user": "u", "item": "a", "ts": "never"}\n'
    Path(dataset_path).write_text(Path(dataset_path).read_text() + invalid_row)
    with ServiceProcess(["demo", dataset_path], tmp_path).wait_until_ready() as demo:
        page.goto(demo.url)
        page.expect("#status").to_have_text("● finished")
        assert page.locator("#outcomes tr:has-text('rejected')").text_content() == "rejected1"
        tiles_text = page.text_content("#tiles")
        demo.popen.send_signal(signal.SIGSTOP)
        page.expect("#status").to_have_text("● not answering")
        demo.popen.send_signal(signal.SIGCONT)
        page.expect("#status").to_have_text("● finished")
        assert page.text_content("#tiles") == tiles_text

    with ServiceProcess(["demo", "--models", "sr", "--rate", 100], tmp_path, demo.port).wait_until_ready():
        page.expect("#leaderboard .swatch").to_have_count(3)
        page.expect("#tiles .tile >> nth=0").to_contain_text("%")
        assert "NaN" not in page.content()
        page.close()


def test_user_data_requires_the_configured_token(page):
    with run_dashboard_server(token="sesame") as (url, worker):
        worker.process_messages(generate_events(150))
        assert "simulated-" not in fetch_url(f"{url}/live.json?find=sim")
        page.goto(url)
        page.fill("#token", "sesame")
        page.keyboard.press("Enter")
        page.expect("#user").to_contain_text("simulated-")
        page.close()
