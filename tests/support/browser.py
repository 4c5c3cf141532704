"""Drives Chromium through Playwright, and checks the pages that it loads."""

import contextlib
import shutil

from support.commands import generate_events, require_dependencies, write_messages

SCRIPT_INJECTION_TEXT = '</script><script>alert("x")</script><img src=x onerror=alert(1)>'
FORMULA_INJECTION_TEXT = "=cmd()"
LONG_ITEM_NAME = "com.google.android.apps.a.very.long.name.of.a.package:and_of_its_process"
_MOBILE_VIEWPORT = {"width": 390, "height": 800}


def write_injection_dataset(event_count):
    """Write `event_count` events whose user ids and item names need escaping, and return the file name."""
    events = generate_events(event_count, user_count=2)
    for index, event in enumerate(events):
        event.user = SCRIPT_INJECTION_TEXT if event.user.endswith("1") else "@other"
        event.item = [SCRIPT_INJECTION_TEXT, FORMULA_INJECTION_TEXT, LONG_ITEM_NAME + event.item][index % 3]
    return write_messages("log.jsonl", events)


@contextlib.contextmanager
def open_checked_page():
    """Yield a page. On exit, assert that it had no console message, script error, dialog or external request."""
    require_dependencies("chromium", modules=["playwright"])
    from playwright.sync_api import expect, sync_playwright

    violations = []

    def check_console_message(message):
        if "net::ERR_" not in message.text:  # Network errors are expected after a test stops its server.
            violations.append(message.text)

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1", "file:")):
            violations.append(request.url)

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        offline_flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags)
        page = browser.new_context(has_touch=True).new_page()
        page.expect = lambda selector: expect(page.locator(selector))
        page.on("console", check_console_message)
        page.on("request", check_request)
        for event_name in ("pageerror", "dialog"):
            page.on(event_name, lambda event: violations.append(str(event)))
        yield page
        assert violations == []


def wait_for_refreshes(page, count):
    """Wait until `page` has completed `count` more requests."""
    for _ in range(count):
        page.wait_for_event("requestfinished")


def find_overflowing_elements(page, selector):
    """Return the text of each element that matches `selector` and extends beyond the right edge of the viewport."""
    return page.locator(selector).evaluate_all(
        """elements => elements
            .filter(element => element.getBoundingClientRect().right > innerWidth)
            .map(element => element.textContent)"""
    )


def fits_mobile_viewport(page):
    """Resize `page` to a phone's viewport, and return whether it needs no horizontal scrolling."""
    page.set_viewport_size(_MOBILE_VIEWPORT)
    return page.evaluate("document.documentElement.scrollWidth") <= _MOBILE_VIEWPORT["width"]
