"""Tests of the zone editor in headless Chromium."""

import cv2
import numpy as np
import pytest

from tests.support.processes import wait_until
from tests.support.sites import LEFT_ZONE, RIGHT_ZONE

expect = pytest.importorskip("playwright.sync_api").expect

TWO_ZONES = {"zones": {"west": LEFT_ZONE, "east": RIGHT_ZONE}}
ZONE_DEPENDENTS = {
    "groups": {"both": ["hall/west", "hall/east"]},
    "alarms": {"full": {"watch": "hall/west", "above": 50}},
}


class ZoneEditorDialog:
    """A page object for the zone editor. Points are (x, y) fractions of the frame's size."""

    def __init__(self, page, site):
        self.page = page
        self.dialog = page.locator("#editor")
        self.stage = page.locator("#editor .stage")
        page.goto(site.url)
        self.open_dialog()

    def open_dialog(self):
        self.page.get_by_role("button", name="Edit zones").first.click()
        expect(self.stage.locator("canvas")).to_have_attribute("width", "160")

    def click_button(self, name):
        self.dialog.get_by_role("button", name=name, exact=True).click()

    def get_shape_row(self, index):
        return self.dialog.locator("#shapes li").nth(index)

    def to_page_coordinates(self, x, y):
        box = self.stage.bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def tap_points(self, *points):
        for point in points:
            self.page.touchscreen.tap(*self.to_page_coordinates(*point))

    def save_changes(self):
        self.click_button("Save")
        expect(self.dialog).to_be_hidden()


def test_number_input_is_parsed_or_rejected_with_field_error(site, page):
    site.apply_settings({"zones": {"west": LEFT_ZONE | {"area_m2": 12500}}})
    editor = ZoneEditorDialog(page, site)
    name, area, error = (editor.get_shape_row(0).locator(part) for part in ("[name=name]", "[name=area_m2]", ".error"))
    assert area.evaluate("input => input.scrollWidth <= input.clientWidth")
    parse_script = """async (texts) => {
        const { parseNumber } = await import("./format.js");
        return texts.map((text) => {
            try { return parseNumber(text, { unit: "m²" }); } catch { return "rejected"; }
        });
    }"""
    expected_values = {"12,5": 12.5, "12.5": 12.5, "12 m2": 12, "12m²": 12, "1 250": 1250, "0,125": 0.125, "": None}
    expected_values |= dict.fromkeys(
        ("20-", "-3", "0", "1,250", "1.250", "1.250,5", "12 ft2", "1e3", "3x4", "1 2"), "rejected"
    )
    assert (
        dict(zip(expected_values, page.evaluate(parse_script, list(expected_values)), strict=True)) == expected_values
    )
    for field, text, message in ((area, "0", "This must be more than 0."), (name, " ", "Give it a name.")):
        field.fill(text)
        editor.click_button("Save")
        expect(error).to_have_text(message)
        expect(field).to_be_focused()
    name.fill("west")
    area.fill("12,5")
    editor.save_changes()
    assert site.saved_config.cameras["hall"].zones["west"].area_m2 == 12.5


def test_zone_rename_updates_references_and_removal_requires_confirmation(site, page):
    site.apply_settings(TWO_ZONES, **ZONE_DEPENDENTS)
    site.path.write_text(site.path.read_text().replace("      west:", "      # by the lifts\n      west:"))
    start_time = site.wait_for_next_record(status="ok")["time"]
    wait_until(
        lambda: (
            ",hall/west,zone,ok,10.0"
            in site.send_request("api/history.csv", fields={"since": start_time}).data.decode()
        )
    )
    editor = ZoneEditorDialog(page, site)
    editor.get_shape_row(0).get_by_label("Name").fill("lifts")
    editor.get_shape_row(1).get_by_label("Name").fill("west")
    editor.save_changes()
    assert "# by the lifts\n      lifts:" in site.path.read_text()
    assert (site.saved_config.groups["both"], site.saved_config.alarms["full"].watch) == (
        ["hall/lifts", "hall/west"],
        "hall/lifts",
    )

    def is_history_renamed():
        csv_text = site.send_request("api/history.csv").data.decode()
        return ",hall/lifts,zone,ok,10.0" in csv_text and ",hall/east," not in csv_text

    wait_until(is_history_renamed)
    editor.open_dialog()
    editor.get_shape_row(0).get_by_label("Remove").click()
    editor.save_changes()
    assert "The group both would lose hall/lifts\n• The alarm full would be removed" in page.dialog_messages[0]
    assert (site.saved_config.groups, site.saved_config.alarms) == ({"both": ["hall/west"]}, {})
    assert "lifts" not in site.path.read_text()


def test_editor_supports_undo_confirms_discard_and_merges_concurrent_edits(site, page):
    site.apply_settings(TWO_ZONES)
    editor = ZoneEditorDialog(page, site)
    editor.get_shape_row(1).get_by_label("Remove").click()
    editor.click_button("Undo")
    editor.click_button("Add zone")
    editor.click_button("Place it for me")
    page.keyboard.press("Shift+ArrowLeft")
    editor.get_shape_row(0).get_by_label("Area").fill("7")
    page.accepts_dialogs = False
    for _ in range(2):
        page.keyboard.press("Escape")
    page.evaluate("location.reload()")
    wait_until(lambda: page.evaluate("1") and len(page.dialog_messages) == 3)
    assert page.dialog_messages == ["Discard your changes?"] * 2 + ["beforeunload"]
    site.apply_settings({"zones": {"west": LEFT_ZONE | {"area_m2": 9}, "east": RIGHT_ZONE, "theirs": LEFT_ZONE}})
    page.accepts_dialogs = True
    editor.save_changes()
    assert page.dialog_messages[3] == "west was changed elsewhere. Save yours all the same?"
    zones = site.saved_config.cameras["hall"].zones
    assert (list(zones), zones["west"].area_m2) == (["west", "east", "theirs", "Zone 1"], 7)
    assert zones["Zone 1"].polygon[0] == (0.25, 0.7)


def test_shared_vertex_moves_in_both_zones_on_last_counted_frame(site, page):
    site.apply_settings(TWO_ZONES)
    site.camera.mode = "blank"
    site.wait_for_next_record(status="obscured")
    editor = ZoneEditorDialog(page, site)
    assert editor.stage.locator("canvas").evaluate("c => c.getContext('2d').getImageData(80, 80, 1, 1).data[0]") > 30
    # The first drag moves a vertex, and the second moves the midpoint handle of an edge.
    for start, end in (((0.5, 0.005), (0.25, 0.005)), ((0.375, 0.5), (0.75, 0.5))):
        page.mouse.move(*editor.to_page_coordinates(*start))
        page.mouse.down()
        page.mouse.move(*editor.to_page_coordinates(*end))
        page.mouse.up()
    editor.save_changes()
    west, east = (set(zone.polygon) for zone in site.saved_config.cameras["hall"].zones.values())
    assert np.allclose(sorted(west & east), [(0.25, 0), (0.5, 1), (0.75, 0.5)], atol=0.003)


def test_touch_input_draws_small_mask_and_line_among_many_zones(site, mobile_page):
    strips = {
        f"Strip {index}": {"polygon": [[index / 15, 0], [(index + 1) / 15, 0], [index / 15, 0.2]]}
        for index in range(15)
    }
    site.apply_settings({"zones": strips})
    editor = ZoneEditorDialog(mobile_page, site)
    expect(editor.stage.locator(".label")).to_have_text(list(strips))
    editor.click_button("Add ignored area")
    editor.get_shape_row(0).get_by_label("Name").tap()
    editor.get_shape_row(15).get_by_label("Name").tap()  # This selects the new mask again, which has no points yet.
    x, y = editor.to_page_coordinates(0.5, 0.5)
    for offset_x, offset_y in ((0, 0), (20, 0), (20, 20), (0, 20), (0, 0)):
        mobile_page.touchscreen.tap(x + offset_x, y + offset_y)
    editor.click_button("Add line")
    editor.tap_points((0.8, 0.4), (0.8, 0.99))
    editor.click_button("Swap in and out")
    for part in (editor.stage, editor.dialog.get_by_role("button", name="Save")):
        expect(part).to_be_in_viewport(ratio=1)
    editor.save_changes()
    hall = site.saved_config.cameras["hall"]
    assert len(hall.ignore["Ignored 1"].polygon) == 4
    assert np.allclose(hall.lines["Line 1"].points, [(0.8, 1), (0.8, 0.4)], atol=0.01)


def test_floor_calibration_produces_metre_grid_and_zone_areas(site, mobile_page):
    corners = [(0.1, 0.9), (0.9, 0.9), (0.7, 0.3), (0.3, 0.3)]
    site.apply_settings({"zones": {"floor": {"polygon": [list(corner) for corner in corners]}}})
    editor = ZoneEditorDialog(mobile_page, site)
    editor.click_button("Mark the floor")
    editor.tap_points(*corners)
    for label, text in {"1 to 2": "4", "2 to 3": "3 m", "3 to 4": "5", "4 to 1": "6", "1 to 3": "50"}.items():
        editor.dialog.get_by_label(label).fill(text)
    editor.click_button("Save")
    expect(editor.get_shape_row(1).locator(".error")).to_contain_text("No four corners have these distances")
    editor.dialog.get_by_label("1 to 3").fill("5")
    editor.click_button("Save")
    expect(editor.dialog.get_by_label("Camera's height").last).to_be_focused()
    mobile_page.keyboard.type("6")
    # The two triangles have 6 and 12 m², and heads at 1.65 m are nearer to the camera than the floor is.
    expected_area_m2 = (6 + 12) * (1 - 1.65 / 6) ** 2
    expect(editor.get_shape_row(0)).to_contain_text(f"{expected_area_m2:.1f} m² of floor")
    grid_endpoints = editor.stage.locator(".grid").evaluate_all(
        "lines => lines.map((line) => [...line.points].map(({ x, y }) => [x, y]))"
    )
    editor.save_changes()
    ground = site.saved_config.cameras["hall"].ground
    homography = cv2.getPerspectiveTransform(np.float32(ground.picture), np.float32(ground.metres))
    endpoints_m = cv2.perspectiveTransform(np.float64(grid_endpoints), homography)
    assert len(grid_endpoints) > 10
    assert np.allclose(endpoints_m, endpoints_m.round(), atol=0.02)
    assert site.saved_config.compute_areas_m2()["hall/floor"] == pytest.approx(expected_area_m2, abs=0.02)


def test_drawing_stays_in_position_when_tools_change_and_camera_is_renamed_and_rotated(site, touch_page):
    site.apply_settings({"zones": {f"Zone {index}": LEFT_ZONE for index in range(1, 4)}})
    editor = ZoneEditorDialog(touch_page, site)
    initial_box = editor.stage.bounding_box()
    editor.click_button("Add zone")
    for point in ((0.6, 0.1), (0.9, 0.1), (0.9, 0.3)):
        editor.tap_points(point)
        assert editor.stage.bounding_box() == initial_box
    assert site.send_edits({"kind": "camera", "was": "hall", "name": "lobby", "values": {"rotate": 180}}).status == 200
    editor.save_changes()
    assert touch_page.dialog_messages == [
        "The image of lobby was rotated elsewhere. Rotate your drawing with it, and save?"
    ]
    polygon = site.saved_config.cameras["lobby"].zones["Zone 4"].polygon
    assert np.allclose(polygon, [(0.4, 0.9), (0.1, 0.9), (0.1, 0.7)], atol=0.01)


def test_zone_that_is_removed_and_redrawn_keeps_its_alarm_and_group(site, mobile_page):
    site.apply_settings({"zones": {"west": LEFT_ZONE | {"area_m2": 9}, "east": RIGHT_ZONE}}, **ZONE_DEPENDENTS)
    editor = ZoneEditorDialog(mobile_page, site)
    editor.get_shape_row(0).get_by_label("Remove").click()
    editor.click_button("Add zone")
    editor.tap_points((0.1, 0.1), (0.4, 0.1), (0.4, 0.8))
    editor.get_shape_row(1).get_by_label("Name").fill("west")
    editor.save_changes()
    config = site.saved_config
    zone = config.cameras["hall"].zones["west"]
    assert (mobile_page.dialog_messages, len(zone.polygon), zone.area_m2) == ([], 3, None)
    assert (config.groups, config.alarms["full"].watch) == (ZONE_DEPENDENTS["groups"], "hall/west")
