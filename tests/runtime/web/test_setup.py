"""Tests of the Set up dialog in headless Chromium."""

import signal

import pytest

from runtime.site.settings import load_site
from runtime.web.edits import EditPlan, EntryEdit
from runtime.web.first_run import _EmptySiteController
from tests.support.cameras import PASSWORD, FakeHttpCamera
from tests.support.processes import find_free_port, wait_until
from tests.support.sites import LEFT_ZONE, StreamProcess

expect = pytest.importorskip("playwright.sync_api").expect


def fill_form(page, **texts_by_label):
    """Fill the entry form. An underscore in a keyword stands for a space in the field's label."""
    for label, text in texts_by_label.items():
        page.locator("#entry").get_by_label(label.replace("_", " "), exact=True).fill(text)


def save_form(page):
    page.locator("#entry").get_by_role("button", name="Save").click()


def test_adding_first_camera_creates_site_file(tmp_path, mobile_page):
    path = tmp_path / "site.yaml"
    port = find_free_port()
    settings_responses = []
    mobile_page.on("response", lambda response: "api/settings" in response.url and settings_responses.append(response))
    with (
        FakeHttpCamera(login=f"viewer:{PASSWORD}", fps=2) as camera,
        StreamProcess("--config", path, "--web", port, "--max-side", 160, "--max-fps", 2) as stream,
    ):
        wait_until(lambda: any("add a camera on the page" in line for line in stream.log))
        mobile_page.goto(f"http://127.0.0.1:{port}/")
        mobile_page.get_by_role("button", name="Add a camera").tap()
        fill_form(mobile_page, Name="Hall", Address="site.yaml")
        save_form(mobile_page)
        expect(mobile_page.locator("[data-key=source] .error")).to_contain_text("not a camera address")
        assert not path.exists()
        fill_form(mobile_page, Address=camera.url, User="viewer", Password=PASSWORD, Most_counts_a_second="0,5")
        save_form(mobile_page)
        expect(mobile_page.locator(".camera canvas")).to_have_attribute("width", "160", timeout=90_000)
        mobile_page.get_by_role("button", name="Set up").tap()
        expect(mobile_page.locator("#setup .detail")).to_have_text(camera.url)
        mobile_page.locator("#setup .detail").tap()
        fill_form(mobile_page, Most_counts_a_second="3")
        save_form(mobile_page)
        expect(mobile_page.locator("[data-key=max_fps] .error")).to_contain_text("--max-fps 2 overrides this value")
        assert "s3cr" not in settings_responses[-1].text() + mobile_page.content() + "".join(stream.log)
        assert stream.stop_with_signal(signal.SIGTERM) == 0
    assert "s3cr" not in path.read_text() and PASSWORD in (tmp_path / "site.secrets.env").read_text()
    assert load_site(path).cameras["Hall"].max_fps == 0.5 and (tmp_path / "site.db").exists()


def test_setup_dialog_edits_groups_alarms_and_camera_rotation(site, page):
    site.apply_settings({"zones": {"left": LEFT_ZONE}})
    page.goto(site.url)
    page.get_by_role("button", name="Set up").click()
    page.get_by_role("button", name="Add group").click()
    fill_form(page, Name="All")
    for member in ("hall", "hall/left"):
        page.get_by_role("checkbox", name=member, exact=True).check()
    save_form(page)
    expect(page.locator("#entry .footer .error")).to_contain_text("Group All: 'hall' and 'hall/left' overlap")
    page.get_by_role("checkbox", name="hall", exact=True).uncheck()
    save_form(page)
    expect(page.locator("#setup [data-kind=group] li")).to_have_count(1)
    page.get_by_role("button", name="Add alarm").click()
    fill_form(page, Name="Busy", Raise_above="8", Clear_below="9", Seconds_that_it_must_last="0")
    page.locator("#entry [data-key=watch] select").select_option("All")
    save_form(page)
    expect(page.locator("[data-key=clear_below] .error")).to_contain_text('at most the value of "Raise above"')
    fill_form(page, Clear_below="")
    page.keyboard.press("Enter")
    expect(page.locator("#banners")).to_contain_text("Alarm: Busy, at All")
    page.locator("#setup [data-kind=camera] li button").click()
    fill_form(page, Name="Lobby")
    page.get_by_label("Turn the picture").select_option("90")
    expect(page.locator("#entry canvas")).to_have_attribute("width", "96")
    start_index = site.get_record_count()
    save_form(page)
    assert site.wait_for_record(start_index, camera="Lobby", status="ok")["zones"] == {"left": 10}
    assert site.saved_config.groups == {"All": ["Lobby/left"]}
    page.locator("#setup [data-kind=alarm] li button").click()
    page.get_by_label("Measure").select_option("down")
    save_form(page)
    expect(page.locator("#alarms .value")).to_have_text("Working")


def test_second_first_camera_is_added_and_demo_clip_loops(tmp_path):
    def add_demo_camera(name):
        edits = [EntryEdit(kind="camera", name=name, values={"source": "demo"})]
        controller.edit(lambda saved_site: EditPlan(saved_site, edits, controller.apply_overrides).changes, "API")

    controller = _EmptySiteController(tmp_path / "site.yaml", 8080)
    add_demo_camera("first")
    add_demo_camera("second")
    cameras = load_site(tmp_path / "site.yaml").cameras
    assert {name: camera.loop for name, camera in cameras.items()} == {"first": True, "second": True}


def test_concurrently_changed_login_is_replaced_only_after_confirmation(site, mobile_page):
    site.apply_settings()
    mobile_page.goto(site.url)
    mobile_page.get_by_role("button", name="Set up").tap()
    mobile_page.locator("#setup [data-kind=camera] li button").tap()
    fill_form(mobile_page, New_address=site.camera.url)
    site.apply_settings({"source": site.camera.url.replace("://", "://other:login@")})
    mobile_page.accepts_dialogs = False
    save_form(mobile_page)
    expect(mobile_page.locator("#entry .save")).to_be_enabled()
    assert mobile_page.dialog_messages == [
        "The address or login of hall was changed elsewhere. Save yours all the same?"
    ]
    assert "other:login" in site.path.read_text()
    mobile_page.accepts_dialogs = True
    save_form(mobile_page)
    expect(mobile_page.locator("#entry")).to_be_hidden()
    assert "other:login" not in site.path.read_text()
