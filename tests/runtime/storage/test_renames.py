"""Tests of renaming places and alarms in the history."""

import pytest

from runtime.config.outputs import HistoryConfig
from runtime.outputs.history_writer import HistoryWriter
from runtime.storage.database import open_for_writing
from runtime.storage.place_names import PlaceNames
from tests.runtime.report.support import make_count_row, make_event_row, write_history
from tests.runtime.storage.support import read_exported_rows
from tests.support.sites import SiteStateDriver


@pytest.fixture
def history_path(tmp_path):
    rows = [make_count_row(0, 1, place="a"), make_count_row(0, 2, place="b")]
    return write_history(tmp_path / "history.db", rows, [make_event_row(0, "raised", place="a", run_s=0)])


def apply_renames(path, *renames):
    """Give each of `renames`, a tuple of arguments of `enqueue_renames`, to a new writer."""
    for arguments in renames:
        writer = HistoryWriter(path, HistoryConfig(path=path))
        writer.enqueue_renames(*arguments)
        writer.write_pending()


def read_place_means(path):
    return [(row["place"], float(row["mean"])) for row in read_exported_rows(path)]


@pytest.mark.parametrize(
    ("renames", "expected_names"),
    [
        ([{"a": "c"}], ["c", "b"]),
        ([{"a": "c"}, {"c": "a"}], ["a", "b"]),
        ([{"a": "b", "b": "a"}], ["b", "a"]),
        ([{"a": "b"}], ["b", "b (removed)"]),
        ([{"a": "c"}, {"a": "c"}], ["c", "b"]),
        ([{"unknown": "b"}], ["a", "b"]),
    ],
)
def test_rows_and_events_follow_their_place(history_path, renames, expected_names):
    apply_renames(history_path, *((new_names,) for new_names in renames))
    assert read_place_means(history_path) == list(zip(expected_names, (1, 2), strict=True))
    assert read_exported_rows(history_path, events=True)[0]["place"] == expected_names[0]


def test_repeated_rename_id_is_applied_once(history_path):
    apply_renames(history_path, *[({"a": "b", "b": "a"}, {"full": 'é "full"'}, "first")] * 2)
    assert read_place_means(history_path) == [("b", 1), ("a", 2)]
    assert read_exported_rows(history_path, events=True)[0]["alarm"] == 'é "full"'


def test_open_row_follows_rename_and_old_name_starts_new_place(history_path):
    writer = HistoryWriter(history_path, HistoryConfig(path=history_path))
    driver = SiteStateDriver(cameras={name: {"source": "0"} for name in "ac"})
    writer.enqueue_record(driver.submit_count("a", 4, 0))
    writer.enqueue_renames({"a": "c"})
    writer.enqueue_record(driver.submit_count("c", 6, 1))
    writer.enqueue_record(driver.submit_count("a", 9, 1))
    writer.request_stop()
    writer.write_pending()
    assert read_place_means(history_path) == [("c", 1), ("b", 2), ("c", 5), ("a", 9)]
    apply_renames(history_path, ({"a": "d"},))
    assert read_place_means(history_path) == [("c", 1), ("b", 2), ("c", 5), ("d", 9)]


def test_rename_cost_is_independent_of_row_count(tmp_path):
    def count_instructions(row_count):
        path = write_history(tmp_path / f"{row_count}.db", map(make_count_row, range(row_count)))
        instructions = []
        with open_for_writing(path) as database:
            database.set_progress_handler(lambda: instructions.append(None), 1)
            PlaceNames(database).rename_places({"hall": "lobby"})
        return len(instructions)

    assert count_instructions(3000) == count_instructions(1000)
