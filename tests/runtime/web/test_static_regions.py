"""Tests of the masks that are suggested for static regions."""

import numpy as np
import pytest

from runtime.counting.counter import Result
from runtime.web import static_regions
from tests.support.sites import create_site_config

expect = pytest.importorskip("playwright.sync_api").expect


def create_camera_config(**settings):
    return create_site_config(cameras={"hall": {"source": "0"} | settings}).cameras["hall"]


def test_detector_suggests_only_small_persistent_regions():
    detector = static_regions.StaticRegionDetector()
    random_generator = np.random.default_rng(0)
    camera = create_camera_config()
    for minute in range(static_regions.WINDOW_SAMPLE_COUNT):
        assert not detector.get_suggested_masks(camera)
        scale = 1 + minute % 2  # The inference resolution alternates.
        has_pedestrian = random_generator.random((60 * scale, 80 * scale)) < 0.01
        density = has_pedestrian.astype(np.float32)
        density[15 * scale, 60 * scale] = minute % 40 != 0  # This poster is occasionally occluded.
        density[15 * scale, 20 * scale] = minute < 120  # This person leaves after two hours.
        density[40 * scale :] = 0.2  # This crowd is stationary.
        detector.add_result(Result(0, density, density.shape[::-1]), 60 * minute)
    (polygon,) = detector.get_suggested_masks(camera)
    assert np.allclose(np.mean(polygon, axis=0), (0.755, 0.255), atol=0.015)
    assert not detector.get_suggested_masks(create_camera_config(ignore={"poster": {"polygon": polygon}}))


def test_suggested_mask_is_applied_only_after_saving(site, page, monkeypatch):
    site.apply_settings()
    monkeypatch.setattr(static_regions, "SAMPLE_INTERVAL_S", 0)
    monkeypatch.setattr(static_regions, "WINDOW_SAMPLE_COUNT", 3)
    site.camera.people = 1
    source = f"{site.camera.url}?restart"  # A new source gets a new detector, which uses the patched constants.
    site.send_edits({"kind": "camera", "was": "hall", "name": "hall", "values": {"source": source}})
    page.goto(site.url)
    expect(page.locator(".mask-suggestions")).to_contain_text("A spot has been counted")
    page.get_by_role("button", name="Edit zones").click()
    page.get_by_role("button", name="Show 1 suggested").click()
    site.wait_for_next_record(count=1)
    page.locator("#editor .save").click()
    site.wait_for_next_record(count=0)
    expect(page.locator(".mask-suggestions")).to_be_hidden()
