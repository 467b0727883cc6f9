import pytest

from export.jetson import manage
from export.jetson.layout import DEMO_SITE_FILE, PACKAGES_DIRECTORY, SITE_DIRECTORY


def write_release(directory, demo_content):
    for name, content in (
        (f"{PACKAGES_DIRECTORY}/{DEMO_SITE_FILE}", demo_content),
        (f"{SITE_DIRECTORY}/site.yaml", b"bundled site"),
    ):
        (directory / name).parent.mkdir(parents=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.mark.parametrize(
    ("board_site", "is_replaced"), [(None, True), (b"new demo", True), (b"old demo", True), (b"custom site", False)]
)
def test_bundled_site_replaces_only_missing_or_demo_site(tmp_path, monkeypatch, board_site, is_replaced):
    bundle = write_release(tmp_path / "bundle", b"new demo")
    monkeypatch.setattr(manage, "CURRENT_LINK", write_release(tmp_path / "current", b"old demo"))
    monkeypatch.setattr(manage.transaction, "read_entry", lambda path: board_site)
    assert manage._select_bundled_site(bundle) == (bundle / SITE_DIRECTORY if is_replaced else None)
