"""Tests that editing a site file preserves its comments and formatting."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import configs
from runtime.common.errors import UserError
from runtime.config.editing import RenameKey, apply_changes
from runtime.site.settings import load_site

TRIANGLE = {"polygon": [[0.0, 0.0], [0.5, 0.0], [0.5, 0.5]]}
BLOCK_STYLE_YAML = """\
# the site
cameras:
    hall:   # by the lifts
        source: rtsp://u:${PASSWORD}@camera/main
        zones:
            # measured in May
            door:  # the main one
                polygon:
                - [0, 0]  # top left
                - [1, 0]
                - [1, 1]  # bottom right
                area_m2: 12  # roughly

            "desk #2": {polygon: [[0, 0], [0, 1], [1, 1]]}  # temporary
    # outside
    yard:
        source: demo
# the end
"""
LAYOUTS = [
    BLOCK_STYLE_YAML,
    "cameras:\n  hall:\n    source: demo",
    "cameras:\n  hall:\n    zones:  # none yet\n    source: demo\n",
    "cameras:\n  hall:\n    source: demo\n    zones: {}\n    ignore:\n# the end\n",
    "cameras: {hall: {source: demo, zones: {door: {polygon: [[0, 0], [1, 0], [1, 1]]}}}}  # one line\n",
    "cameras:\n  yard: &usual {source: demo}\n  hall:\n    <<: *usual\n    max_fps: 2\n",
]
UNRELATED_COMMENTS = ("# the site", "# by the lifts", "# outside", "# the end", "# one line")
POLYGONS = st.sampled_from([TRIANGLE, {"polygon": [[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]]}])
NAMES = st.sampled_from(["door", "desk #2", "no", "7", "a: b", "é <b>", "${HOME}", "{x}, 'y'", "長" * 150])


def dump_polygons(camera):
    return camera.model_dump(mode="json", include={"zones", "ignore"}, exclude_none=True)


def save_polygons(path, new_values):
    old_values = dump_polygons(load_site(path).cameras["hall"])
    changes = {
        ("cameras", "hall", key): new_values.get(key)
        for key in old_values
        if new_values.get(key, {}) != old_values[key]
    }
    path.write_bytes(apply_changes(path.read_bytes(), changes)[0])


def find_comments(text):
    return re.findall(r"# .*", text)


@settings(max_examples=60)
@given(
    st.sampled_from(LAYOUTS),
    st.dictionaries(NAMES, POLYGONS | POLYGONS.map(lambda shape: shape | {"area_m2": 3.5}), max_size=3),
    st.dictionaries(NAMES, POLYGONS, max_size=2),
)
def test_edit_preserves_unrelated_comments_in_every_layout(tmp_path_factory, text, zones, ignore):
    path = tmp_path_factory.mktemp("site") / "site.yaml"
    path.write_text(text)
    save_polygons(path, {"zones": zones, "ignore": ignore})
    assert dump_polygons(load_site(path).cameras["hall"]) == {"zones": zones, "ignore": ignore}
    assert [comment for comment in find_comments(path.read_text()) if comment in UNRELATED_COMMENTS] == [
        comment for comment in find_comments(text) if comment in UNRELATED_COMMENTS
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_edit_preserves_all_other_bytes(tmp_path, encoding):
    path = tmp_path / "site.yaml"
    path.write_bytes(BLOCK_STYLE_YAML.replace("\n", "\r\n").encode(encoding))
    new_values = dump_polygons(load_site(path).cameras["hall"])
    new_values["zones"]["entrée"] = TRIANGLE
    save_polygons(path, new_values)
    added_text = "            entrée:\n                polygon: [[0, 0], [0.5, 0], [0.5, 0.5]]\n    # outside"
    assert path.read_bytes() == BLOCK_STYLE_YAML.replace("    # outside", added_text).replace("\n", "\r\n").encode(
        encoding
    )


@pytest.mark.parametrize(
    ("text", "new_values", "message"),
    [
        (BLOCK_STYLE_YAML + "alarms: {a: {watch: hall/door, above: 1}}", {}, "alarms.a.watch"),
        (BLOCK_STYLE_YAML, {"zones": {"line": {"polygon": [[0, 0], [1, 1]]}}}, "at least 3"),
        ("cameras:\n  hall: &both {source: demo}\n  yard: *both\n", {"zones": {"a": TRIANGLE}}, "anchor"),
    ],
)
def test_rejected_edit_leaves_file_unchanged(tmp_path, text, new_values, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        save_polygons(tmp_path / "site.yaml", new_values)
    assert (tmp_path / "site.yaml").read_text() == text


@settings(max_examples=30)
@given(
    st.sampled_from([BLOCK_STYLE_YAML, LAYOUTS[4], LAYOUTS[4].replace("door: {", "door:{")]),
    NAMES.filter("desk #2".__ne__),
)
def test_rename_changes_only_the_key(text, name):
    changes = {("cameras", "hall", "zones", RenameKey("door")): name, ("cameras", RenameKey("hall")): "lobby"}
    content, site = apply_changes(text.encode(), changes)
    assert next(iter(site.cameras["lobby"].zones)) == name
    assert find_comments(content.decode().replace("desk #2", "")) == find_comments(text.replace("desk #2", ""))
    inverse_changes = {("cameras", "lobby", "zones", RenameKey(name)): "door", ("cameras", RenameKey("lobby")): "hall"}
    assert apply_changes(content, inverse_changes)[0].decode() == text


@pytest.mark.parametrize("inline_comment", ["", "  # drawn by Ops"])
def test_entry_renamed_to_removed_name_does_not_inherit_its_comments(inline_comment):
    zones = ("cameras", "hall", "zones")
    text = BLOCK_STYLE_YAML.replace("zones:", f"zones:{inline_comment}")
    content, site = apply_changes(
        text.encode(), {(*zones, RenameKey("door")): None, (*zones, RenameKey("desk #2")): "door"}
    )
    assert list(site.cameras["hall"].zones) == ["door"]
    zone_comments = [*find_comments(inline_comment), "# temporary"]
    assert find_comments(content.decode()) == ["# the site", "# by the lifts", *zone_comments, "# outside", "# the end"]


def test_edited_zone_retains_comments_and_removed_zone_drops_them(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text(BLOCK_STYLE_YAML)
    save_polygons(path, {"zones": {"door": TRIANGLE | {"area_m2": 7}}})
    assert find_comments(path.read_text()) == [
        comment for comment in find_comments(BLOCK_STYLE_YAML) if comment != "# temporary"
    ]


@pytest.mark.parametrize("name", ["site.yaml", "site-demo.yaml"])
def test_edit_of_arbitrary_keys_preserves_example_layout(name):
    content = (Path(configs.__file__).parent / name).read_bytes()
    assert apply_changes(content, {})[0] == content
    edited_content, site = apply_changes(
        content, {("cameras", "1.10"): {"source": "0", "loop": False}, ("device",): "010"}
    )
    assert (site.device, list(site.cameras)[-1]) == ("010", "1.10")
    assert len(set(content.splitlines()) - set(edited_content.splitlines())) == 1


COMMENTED_LISTS_YAML = """\
cameras:
  hall:
    source: demo
    zones:
      door:
        polygon:
          - [0, 0]  # top left
          # by the stairs
          - [0.50, 0]  # top right
          - [0.50, 1]  # bottom right
        # measured in May
        area_m2: 12
  yard: {source: demo}
  roof: {source: demo}
groups:
  all:
    - hall  # indoors
    # since June
    - yard  # outdoors
    - roof  # upstairs
# the end
"""


@pytest.mark.parametrize(
    ("members", "removed_lines"),
    [
        (["yard", "roof"], "    - hall  # indoors\n"),
        (["hall", "roof"], "    # since June\n    - yard  # outdoors\n"),
        (["hall", "yard"], "    - roof  # upstairs\n"),
    ],
)
def test_removed_list_item_takes_only_its_own_comments(members, removed_lines):
    content, _ = apply_changes(COMMENTED_LISTS_YAML.encode(), {("groups", "all"): members})
    assert content.decode() == COMMENTED_LISTS_YAML.replace(removed_lines, "")


@pytest.mark.parametrize(
    ("index", "vertex", "previous_line"),
    [(1, [0.25, 0.1], "# top left\n"), (2, [0.75, 0.5], "# top right\n"), (3, [0, 1], "# bottom right\n")],
)
def test_inserted_vertex_leaves_other_lines_unchanged(index, vertex, previous_line):
    polygon = [[0, 0], [0.5, 0], [0.5, 1]]
    polygon.insert(index, vertex)
    content, _ = apply_changes(
        COMMENTED_LISTS_YAML.encode(), {("cameras", "hall", "zones", "door", "polygon"): polygon}
    )
    assert content.decode() == COMMENTED_LISTS_YAML.replace(previous_line, f"{previous_line}          - {vertex}\n")


def test_list_that_is_shared_through_anchor_is_changed_in_one_place_only():
    content = b"cameras: {hall: {source: demo}, yard: {source: demo}}\ngroups: {old: &both [hall, yard], new: *both}\n"
    _, site = apply_changes(content, {("groups", "new"): ["hall"]})
    assert site.groups == {"old": ["hall", "yard"], "new": ["hall"]}
