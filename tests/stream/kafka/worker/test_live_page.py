"""The live page of a Kafka worker, in a browser."""

from support.commands import generate_events


def test_page_finds_users_in_every_assigned_partition(page, create_deployment):
    deployment = create_deployment(2)
    worker = deployment.start_worker("--show-users").wait_until_ready()
    deployment.send_messages(generate_events(600))
    deployment.wait_until_consumed(worker)
    page.goto(worker.url)
    page.expect("#source").to_have_text("deployment main, partitions 0, 1")
    page.expect("#lagging").to_be_visible()
    page.fill("#find", "SIMULATED")
    page.expect("#found a").to_have_count(8)
    page.click("#found a >> nth=-1")
    page.expect("#user").to_have_text("simulated-8")
    page.expect("#next .next").to_have_count(5)
    page.expect("#status").to_have_text("● no messages")
    assert "%" in page.text_content("#tiles")
    page.close()
