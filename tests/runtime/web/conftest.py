"""Fixtures for the web tests: one browser for the package, and one running site for each module."""

import pytest
import urllib3

from runtime.site.settings import load_site
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import require_program, wait_until
from tests.support.sites import BlockCounter, RunningSite, write_site

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 740}, "has_touch": True, "is_mobile": True}
TABLET_OPTIONS = PHONE_OPTIONS | {"viewport": {"width": 1180, "height": 820}}
DEFAULT_PEOPLE_COUNT = 12


class SharedSite(RunningSite):
    """A running site with the camera "hall", which each test reconfigures by rewriting the site file."""

    def __init__(self, directory, camera):
        self.directory = directory
        self.camera = camera
        self.counter = BlockCounter()
        self.outputs = {"web": {"port": 0}, "history": {"path": "history.db", "interval_s": 0.5}}
        self.path = write_site(directory, cameras={"hall": {"source": camera.url}}, outputs=self.outputs)
        super().__init__(self.path, self.counter)

    def apply_settings(self, hall_settings=None, cameras=None, **site_settings):
        """Reset the fake camera and counter, save the settings, and wait for a record that uses them."""
        self.camera.people = DEFAULT_PEOPLE_COUNT
        self.camera.mode = "live"
        self.counter.people_per_block = 1
        all_cameras = {"hall": {"source": self.camera.url} | (hall_settings or {})} | (cameras or {})
        write_site(self.directory, cameras=all_cameras, outputs=self.outputs, **site_settings)
        expected_config = self.saved_config
        wait_until(lambda: self.runner.latest().site == expected_config)
        self.wait_for_next_record(camera="hall", status="ok")

    @property
    def saved_config(self):
        return load_site(self.path)

    def send_request(self, path, method="GET", **options):
        return urllib3.request(method, self.url + path, retries=False, timeout=120, **options)

    def send_edits(self, *edits, **options):
        return self.send_request("api/settings", "PATCH", json={"edits": edits} | options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        FakeHttpCamera(people=DEFAULT_PEOPLE_COUNT, fps=4) as camera,
        SharedSite(tmp_path_factory.mktemp("site"), camera) as running_site,
    ):
        yield running_site


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=require_program("chromium"))


def open_page(browser, **options):
    """Yield a page, and fail afterwards if it had a JavaScript error.

    The page records each native dialog in `dialog_messages`, and accepts it unless `accepts_dialogs` is set to False.
    """
    script_errors = []
    with browser.new_page(locale="en-GB", timezone_id="Asia/Kolkata", **options) as page:
        page.dialog_messages = []
        page.accepts_dialogs = True

        def handle_dialog(dialog):
            page.dialog_messages.append(dialog.message or dialog.type)
            if page.accepts_dialogs:
                dialog.accept()
            else:
                dialog.dismiss()

        page.on("pageerror", lambda error: script_errors.append(error.stack))
        page.on("dialog", handle_dialog)
        yield page
    assert not script_errors


@pytest.fixture
def page(browser):
    yield from open_page(browser)


@pytest.fixture
def mobile_page(browser):
    yield from open_page(browser, **PHONE_OPTIONS)


@pytest.fixture(params=[PHONE_OPTIONS, TABLET_OPTIONS], ids=["phone", "tablet"])
def touch_page(browser, request):
    yield from open_page(browser, **request.param)
