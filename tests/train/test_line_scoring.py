"""Tests of the scoring of counting lines against a manual tally."""

import math

import pytest

from runtime.common.errors import UserError
from tests.runtime.flow.test_site_integration import RedMarkerCounter, write_crossing_clip
from tests.support.commands import get_error_line, run_module
from tests.support.sites import write_site
from train.evaluation.line_scoring import score_lines
from train.evaluation.tally_file import TalliedLine, read_tally

LINES = [TalliedLine("gate", "North", 600), TalliedLine("gate", "stairs", 600), TalliedLine("hall", "stairs", 600)]


class DescribedCounter(RedMarkerCounter):
    description = "markers"


def read_text_tally(directory, text):
    (directory / "tally.csv").write_bytes(text.encode())
    entries = read_tally(directory / "tally.csv", LINES)
    return [(entry.place, entry.direction, entry.from_s, entry.to_s, entry.count) for entry in entries]


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clip")
    return directory, write_crossing_clip(directory)


@pytest.fixture
def score_clip(clip_directory, tmp_path):
    """Return a function that scores a clip in which two people cross inward and one outward."""
    directory, camera = clip_directory

    def score(tally_text, tolerance_percent=None, **settings):
        cameras = {
            "gate": camera | {"source": "rtsp://admin:${UNSET_PASSWORD}@192.0.2.1/main"} | settings,
            "other": camera | {"source": "0"},
        }
        site_path = write_site(tmp_path, cameras=cameras, outputs={"history": {"path": "history.db"}})
        (tmp_path / "tally.csv").write_text(tally_text)
        videos = [f"gate={directory / 'clip.avi'}"]
        return score_lines(
            videos, site_path, tmp_path / "tally.csv", tolerance_percent, create_counter=lambda key: DescribedCounter()
        )

    return score


@pytest.mark.parametrize(
    "text",
    [
        "line,in,out\ngate/North,12,3\n",
        "\ufeffTally;;\r\n\r\n Out ;LINE;In;Notes\r\n3;north;12.0;rain\r\n;;\r\n3;Total;12\r\nSigned\r\n",
        "place\tdirection\tcount\nNorth\tOUT\t3\nNorth\tin\t12\n",
    ],
)
def test_tally_layouts_give_same_entries(tmp_path, text):
    assert read_text_tally(tmp_path, text) == [
        ("gate/North", "in", 0, math.inf, 12),
        ("gate/North", "out", 0, math.inf, 3),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("line,in,out\n", "no counts"),
        ("line,in,in\nNorth,1,2", "more than one column 'in'"),
        ("line,in\nsouth,1", "row 2: 'south' names 0 lines.*gate/North"),
        ("line,in\n,1", "row 2: '' names 0 lines"),
        ("line,in\nstairs,1", "names 2 lines.*gate/stairs, hall/stairs"),
        ("line,in,out\nNorth,1,", "the count is empty"),
        ("line,in\nNorth,-1", "not a count"),
        ("line,in\nNorth,1.5", "not a whole number"),
        ("line,in,out\nNorth,1,200,3", "a number with no header"),
        ("line,direction,count\nNorth,left,1", "the direction is 'left'"),
        ("line,in\nNorth,1\nnorth,2", "rows 2 and 3 both count gate/North in"),
        ("line,from,to,in\nNorth,0,5:00,1\nNorth,4:00,6:00,2", "rows 2 and 3 both count"),
        ("line,from,to,in\nNorth,08:00:00,08:05:00,1", "beyond the video's end at 0:10:00"),
        ("line,from,to,in\nNorth,5,5,1", "is not after from"),
        ("line,from,in\nNorth,noon,1", "got 'noon'"),
    ],
)
def test_invalid_tally_is_rejected_with_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_text_tally(tmp_path, text)


def test_matching_tally_passes_and_leaves_site_untouched(score_clip, tmp_path):
    result = score_clip("line,in,out\ndoor,2,1", tolerance_percent=5)
    assert (result.verdict, result.overall_error_percent) == ("pass", 0)
    certificate = result.format_certificate()
    for text in ("Result: PASS", "clip.avi (SHA-256 ", "blocks.onnx", "not tested: other/door", "Customer: name"):
        assert text in certificate
    assert sorted(path.name for path in tmp_path.iterdir()) == ["site.yaml", "tally.csv"]


def test_opposite_errors_do_not_cancel_and_swapped_directions_are_reported(score_clip):
    result = score_clip("line,in,out\ndoor,1,2", tolerance_percent=60).to_dict()
    assert [(line["error"], line["verdict"]) for line in result["lines"]] == [(1, "fail"), (-1, "pass")]
    assert (result["verdict"], result["error_percent"]) == ("fail", 66.67)
    assert any("swapped" in note for note in result["notes"])


def test_crossings_are_assigned_to_their_periods(score_clip):
    result = score_clip("line,from,to,in\ndoor,0,0:01,0\ndoor,1,,2")
    assert [period.counted for period in result.scores[0].periods] == [0, 2]
    assert result.verdict is None
    assert "0:00:01 | end" in result.format_certificate()


def test_line_that_site_cannot_count_never_passes(score_clip):
    result = score_clip("line,in,out\ndoor,0,0", tolerance_percent=5, max_fps=1)
    assert result.verdict == "incomplete"
    assert "raise max_fps" in result.format_certificate()


def test_missing_option_is_one_error_line():
    assert "--config is missing" in get_error_line(run_module("train.evaluate", "--video=a.mp4", "--tally=a.csv"))
