"""Tests of frame annotation and model upload."""

import errno
import json
import zipfile

import numpy as np
import pytest

from runtime.backends.model_file import SHIPPED_MODEL
from runtime.pipeline import counter_pool
from runtime.storage import annotations
from tests.support.processes import wait_until
from tests.support.sites import RIGHT_ZONE, BlockCounter

expect = pytest.importorskip("playwright.sync_api").expect


def test_check_dialog_saves_annotations_and_uploads_model(site, page, tmp_path, monkeypatch):
    monkeypatch.setattr(counter_pool, "load_counter", lambda key: BlockCounter(people_per_block=2))
    site.apply_settings({"ignore": {"poster": RIGHT_ZONE}})
    page.goto(site.url)
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator("#count-comparison")).to_have_text("Counted 10, marked 10")
    stage = page.locator("#check .stage")
    box = stage.bounding_box()
    # The fourth click removes the third head, and the fifth is inside the mask.
    for x, y in ((0.1, 0.5), (0.2, 0.5), (0.3, 0.5), (0.3, 0.5), (0.9, 0.9)):
        stage.click(position={"x": x * box["width"], "y": y * box["height"]})
    stage.press("Shift+ArrowLeft")
    stage.press("Enter")
    expect(page.locator("#count-comparison")).to_have_text("Counted 10, marked 13: 3 too few (23%)")
    page.get_by_role("button", name="Keep this frame").click()
    expect(page.locator("#checked")).to_contain_text("off by 3.0 people on average (23%), mostly too few")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download 1 frame").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    (image_path,) = tmp_path.glob("*.jpg")
    points = json.loads(image_path.with_suffix(".json").read_text())["points"]
    assert len(points) == 14
    assert np.allclose(points[10], (16, 48), atol=0.5)

    page.locator("#model-file").set_input_files(image_path)
    expect(page.locator("#check .error")).to_contain_text("The file is corrupt, modified or not an ONNX model")
    page.locator("#model-file").set_input_files(SHIPPED_MODEL)
    expect(page.locator("#check-model")).to_contain_text("Its own model", timeout=120_000)
    expect(page.locator("#checked")).to_contain_text("No frame has been checked with this model")
    site.wait_for_next_record(count=20)
    page.get_by_role("button", name="Use the site's").click()
    expect(page.locator("#check-model")).to_contain_text("The site's model")
    assert not list((site.directory / "uploaded-models").iterdir())
    wait_until(lambda: len(site.get_events(setting="cameras.hall.model", origin="page (127.0.0.1)")) == 2)
    site.send_edits({"kind": "camera", "was": "hall", "name": "../lobby"})
    assert site.send_request("api/checks", fields={"camera": "../lobby"}).json()["frames"] == 1


def test_double_tap_keeps_one_frame_of_renamed_camera_and_frame_can_be_deleted(site, mobile_page):
    site.apply_settings()
    mobile_page.goto(site.url)
    mobile_page.get_by_role("button", name="Check", exact=True).tap()
    save_button = mobile_page.locator("#check .save")
    expect(save_button).to_be_enabled()
    assert site.send_edits({"kind": "camera", "was": "hall", "name": "foyer"}).status == 200
    save_button.tap()
    expect(mobile_page.locator("#new-frame")).to_be_enabled()
    save_button.tap(force=True)
    expect(save_button).to_have_text("Frame is kept")
    assert len(list(site.directory.glob("checked/foyer-*/*.jpg"))) == 1
    site.wait_for_next_record(camera="foyer", status="ok")  # A renamed camera reconnects before it has a frame.
    mobile_page.get_by_role("button", name="New frame").tap()
    mobile_page.get_by_role("button", name="Keep this frame").tap()
    expect(mobile_page.locator("#stored-frames li")).to_have_count(2)
    older_image_path, _ = sorted(site.directory.glob("checked/foyer-*/*.jpg"))
    mobile_page.locator("#stored-frames button").first.tap()
    expect(mobile_page.locator("#stored-frames li")).to_have_count(1)
    assert {path.stem for path in older_image_path.parent.iterdir()} == {older_image_path.stem}


def store_frame(site, camera, heads):
    frozen_frame = site.send_request(f"api/freeze?camera={camera}", "POST").json()
    return site.send_request("api/checks", "POST", json={"id": frozen_frame["id"], "heads": heads})


def test_saved_annotations_are_readable_as_training_data_without_masked_areas(site):
    labelled_directory = pytest.importorskip("train.data.labelled_directory")
    site.apply_settings({"ignore": {"stand": {"polygon": [[0, 0], [0.8, 0], [0, 0.8]]}}})
    store_frame(site, "hall", [[0, 0], [0.5, 0.5], [1, 1]])
    (dataset_directory,) = site.directory.glob("checked/hall-*")
    (sample,) = labelled_directory.read_labelled_directory(dataset_directory)
    image = sample.load_image()
    ys, xs = np.indices(image.shape[:2]) + 0.5
    assert sample.count == 2
    assert np.ptp(image[xs / image.shape[1] + ys / image.shape[0] < 0.8], axis=0).max() == 0
    assert site.send_request("api/checks?camera=hall", "DELETE").status == 200


def test_full_disk_and_invalid_label_file_return_json_errors(site, monkeypatch):
    def write_only_images(path, content):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        path.write_bytes(content)

    site.apply_settings()
    monkeypatch.setattr(annotations, "write_atomically", write_only_images)
    response = store_frame(site, "hall", [])
    assert response.status == 400 and "No space left on device; check" in response.json()["error"]
    directory = annotations.AnnotationStore(site.directory, "hall").directory
    assert not list(directory.iterdir())
    for content in ("{", "[]", '{"check": {"model": "edge.onnx"}}'):
        (directory / "frame.json").write_text(content)
        response = site.send_request("api/checks?camera=hall")
        assert response.status == 400 and "frame.json is invalid" in response.json()["error"]
    assert site.send_request("api/checks?camera=hall", "DELETE").status == 200
