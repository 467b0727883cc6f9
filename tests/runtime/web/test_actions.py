"""Tests of acknowledgements, test messages, alarm hours and the audit trail, in the API and on the page."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.notification_receivers import URL_SECRET, run_http_receiver
from tests.support.processes import wait_until

expect = pytest.importorskip("playwright.sync_api").expect

FULL_ALARM = {"watch": "hall", "above": 5, "hold_s": 0}
LINES = {"door": {"points": [[0.7, 0.2], [0.7, 0.9]]}, "gate": {"points": [[0.3, 0.2], [0.3, 0.9]]}}


@pytest.fixture
def receiver(site, monkeypatch):
    """Yield the HTTP receiver of the target "duty", which the site has from its next `apply_settings`."""
    with run_http_receiver() as server:
        monkeypatch.setitem(site.outputs, "notify", {"duty": {"url": server.url, "alarms": ["full"]}})
        yield server
        del site.outputs["notify"]
        site.apply_settings()


def get_alarm(site):
    return site.send_request("api/state").json()["alarms"][0]


def wait_for_audit_event(site, **fields):
    def find_event():
        events = site.send_request("api/audit").json()["events"]
        return next((event for event in events if fields.items() <= event.items()), None)

    return wait_until(find_event)


def test_api_acknowledges_only_raised_alarm_and_only_from_same_origin(site):
    def acknowledge_alarm(name, **options):
        return site.send_request("api/acknowledge", "POST", json={"alarm": name}, **options)

    site.apply_settings(alarms={"busy": FULL_ALARM, "calm": FULL_ALARM | {"above": 99}})
    wait_until(lambda: get_alarm(site)["raised"])
    assert "is not raised" in acknowledge_alarm("calm").json()["error"]
    assert "there is no alarm" in acknowledge_alarm("absent").json()["error"]
    assert acknowledge_alarm("busy", headers={"Origin": "http://example.org"}).status == 403
    assert get_alarm(site)["acknowledged"] is None
    assert acknowledge_alarm("busy", headers={"X-Forwarded-For": "192.0.2.5"}).status == 200
    event = wait_for_audit_event(site, state="acknowledged", alarm="busy", origin="API (127.0.0.1)")
    assert wait_until(lambda: get_alarm(site)["acknowledged"]) == event["time"]
    assert get_alarm(site)["state"] == "raised"
    assert get_alarm(site)["since"] == site.get_events(alarm="busy", state="raised")[0]["time"]


def test_acknowledgement_and_changed_limit_appear_in_audit_trail(site, mobile_page):
    name = "<i>crowded</i>"
    site.apply_settings(alarms={name: FULL_ALARM | {"above": 6}})
    mobile_page.goto(site.url)
    mobile_page.get_by_role("button", name=f"Acknowledge {name}").tap()
    expect(mobile_page.locator(".banner.acknowledged")).to_contain_text("Acknowledged at")
    expect(mobile_page.locator(".banner.acknowledged")).to_contain_text("GMT+5:30")  # The site is in another zone.
    expect(mobile_page.locator(".banner button")).to_be_hidden()
    expect(mobile_page.locator("#alarms li")).to_contain_text("from page (127.0.0.1)")
    expect(mobile_page.locator("#log li").first).to_contain_text("acknowledged")
    site.send_edits({"kind": "alarm", "was": name, "name": name, "values": {"above": 9999}})
    wait_for_audit_event(site, new_value="9999")
    mobile_page.get_by_role("button", name="Audit trail").tap()
    change, acknowledgement = (mobile_page.locator("#audit-events li").nth(index).locator("p") for index in range(2))
    expect(change).to_contain_text([f"{name}.above", "From 6 to 9999", "API (127.0.0.1)"])
    expect(acknowledgement).to_contain_text([f"Alarm {name}, at hall, was acknowledged", "page (127.0.0.1)"])


def test_forms_edit_alarm_hours_and_group_of_lines_with_keyboard(site, page):
    other_day = f"{datetime.now(timezone.utc) + timedelta(days=3):%a} 09:00-10:00"
    site.apply_settings({"lines": LINES}, alarms={"late": FULL_ALARM}, occupancy={"inside": {"lines": ["hall/door"]}})
    page.goto(site.url)
    page.get_by_role("button", name="Set up").press("Enter")
    page.get_by_role("button", name="Add group").press("Enter")
    page.keyboard.type("doors")
    for key in ("Tab", "Tab", "Space", "Tab", "Space"):
        page.keyboard.press(key)
    expect(page.get_by_role("checkbox", name="hall", exact=True)).to_be_disabled()
    page.keyboard.press("Enter")
    expect(page.locator("#setup [data-kind=group] .detail")).to_have_text("hall/door + hall/gate")

    page.locator("#setup [data-kind=alarm] li button").press("Enter")
    hours_input = page.get_by_label("Days and hours")
    hours_input.fill("Mon 9-25")
    hours_input.press("Enter")
    expect(page.locator("[data-key=active] .error")).to_contain_text("write days and hours such as")
    hours_input.fill(other_day)
    hours_input.press("Enter")
    expect(page.locator("#alarms .pill")).to_have_text("Outside its hours")
    expect(page.locator("#alarms .note")).to_have_text(f"Active {other_day}")
    assert get_alarm(site)["judged"]
    wait_for_audit_event(site, setting="alarms.late.active", new_value=other_day, origin="page (127.0.0.1)")
    page.locator("#setup [data-kind=alarm] li button").press("Enter")
    hours_input.fill("")
    hours_input.press("Enter")
    wait_until(lambda: site.saved_config.alarms["late"].active is None)
    expect(page.locator("#entry")).to_be_hidden()
    page.keyboard.press("Escape")

    page.evaluate("() => { window.prompt = () => '40'; }")
    page.get_by_role("button", name="Set count").press("Enter")
    wait_for_audit_event(site, state="count set", place="inside", new_value="40", origin="page (127.0.0.1)")


def test_page_shows_result_of_test_message_and_api_hides_url(site, page, receiver):
    site.apply_settings(alarms={"full": FULL_ALARM | {"above": 99}})
    page.goto(site.url)
    page.get_by_role("button", name="Set up").click()
    for status, expected_text in ((401, "The test failed. The service answered 401"), (200, "The service accepted")):
        receiver.status = status
        page.get_by_role("button", name="Send a test to duty").click()
        expect(page.locator("#targets .result")).to_contain_text(expected_text)
        assert len(receiver.messages) == (status == 200)
        for path in ("state", "settings", "audit", "events", "history.csv?events=true"):
            assert URL_SECRET.encode() not in site.send_request(f"api/{path}").data, path


def test_page_lists_the_events_of_a_target_without_alarms(site, page, receiver):
    site.outputs["notify"] = {"technician": {"url": receiver.url, "alarms": [], "events": ["camera", "output"]}}
    site.apply_settings()
    page.goto(site.url)
    page.get_by_role("button", name="Set up").click()
    expect(page.locator("#targets")).to_contain_text("No alarms. Events: camera, output")


def test_only_one_test_message_is_sent_at_a_time(site, receiver):
    def send_test_message(target="duty"):
        return site.send_request("api/test-message", "POST", json={"target": target})

    site.apply_settings(alarms={"full": FULL_ALARM | {"above": 99}})
    assert "there is no notification target" in send_test_message("absent").json()["error"]
    receiver.responding.clear()
    with ThreadPoolExecutor() as executor:
        first_response = executor.submit(send_test_message)
        wait_until(lambda: receiver.request_count)
        assert send_test_message().status == 429
        receiver.responding.set()
    assert first_response.result().status == 200


def test_renamed_or_removed_alarm_is_updated_in_notification_targets(site, receiver):
    site.apply_settings(alarms={"full": FULL_ALARM | {"watch": "all"}}, groups={"all": ["hall"]})
    assert site.send_edits({"kind": "alarm", "was": "full", "name": "packed"}).status == 200
    assert site.saved_config.outputs.notify["duty"].alarms == ["packed"]
    assert site.send_edits({"kind": "group", "was": "all"}, with_uses=True).status == 200
    assert site.saved_config.outputs.notify["duty"].alarms == []


def test_accepted_view_and_deleted_frames_are_audited(site):
    site.apply_settings()
    frame_id = site.send_request("api/freeze?camera=hall", "POST").json()["id"]
    site.send_request("api/checks", "POST", json={"id": frame_id, "heads": []})
    for _ in range(2):
        assert site.send_request("api/checks?camera=hall", "DELETE").status == 200
    site.send_request("api/accept-view", "POST", json={"camera": "hall"})
    wait_for_audit_event(site, state="view accepted", origin="API (127.0.0.1)")
    (event,) = (
        event for event in site.send_request("api/audit").json()["events"] if event["state"] == "frames deleted"
    )
    assert (event["reason"], event["origin"]) == ("1 of the checked frames of hall was deleted", "API (127.0.0.1)")
