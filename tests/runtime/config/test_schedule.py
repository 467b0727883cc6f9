"""Tests of an alarm's `active` days and hours, and of the site's time zone."""

import random
import time
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from runtime.common.errors import UserError
from runtime.common.yaml_loader import parse_yaml
from runtime.config.schedule import parse_schedule
from runtime.config.time_zones import get_machine_time_zone
from tests.runtime.state.support import DOOR_LINE
from tests.support.sites import create_site_config

PARIS = ZoneInfo("Europe/Paris")
WEEKDAYS, WEEKEND, ALL_DAYS = range(5), (5, 6), range(7)


def load_schedule(yaml_text):
    alarm = {"watch": "hall", "above": 1} | parse_yaml(f"active: {yaml_text}", "site")
    return create_site_config(cameras={"hall": {"source": "0"}}, alarms={"full": alarm}).alarms["full"].active


def list_intervals(days, start_h, duration_h):
    return [(day * 1440 + round(start_h * 60), round(duration_h * 60)) for day in days]


def parse_unix_s(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("spellings", "expected_intervals"),
    [
        (
            [
                "Mon-Fri 07:00-19:00",
                "monday to friday, 7am to 7pm",
                "Weekdays 7-19",
                "07:00\u201319:00 on weekdays",
                "Mo-Fr 0700-1900",
                "Mon, Tues, Wed, Thurs and Fri from 7.00 until 19.00",
                "Mon..Fri 7h-19h00",
                "Mon-Fri 7 a.m. - 7 p.m.",
                "{days: [mon, tue, wed, thu, fri], hours: 07:00-19:00}",
                "{days: Mon-Fri, from: '07:00', to: 19:00}",
                "[{days: weekdays, start: 7, end: 19}]",
                "{Mon-Fri: 07:00:00-19:00:00}",
            ],
            list_intervals(WEEKDAYS, 7, 12),
        ),
        (
            ["22:00-06:00", "daily 22-6", "10pm-6am", "10-6am", "{hours: [22:00-06:00]}"],
            list_intervals(ALL_DAYS, 22, 8),
        ),
        (["weekends", "[Sat, Sun]", "Sat-Sun 00:00-24:00", "Sat/Sun 0:00-23:59"], list_intervals(WEEKEND, 0, 24)),
        (["always", "24/7", "every day, all day", "midnight-midnight"], list_intervals(ALL_DAYS, 0, 24)),
        (["Fri-Mon 1:30-5pm", "Fri-Mon 1:30pm-5"], list_intervals((4, 5, 6, 0), 13.5, 3.5)),
        (["Sun noon-midnight", "Sundays 12pm-12am"], list_intervals([6], 12, 12)),
        (["Sun noon-6"], list_intervals([6], 12, 6)),
        (["Fri 18:00 - Mon 06:00"], list_intervals([4], 18, 60)),
        (
            [
                "Mon-Fri 7-9, 16-19; Sat 10-14",
                "Mon-Fri 7-9 and 16-19, Sat 10-14",
                "7-9, 16-19 Mon-Fri, 10-14 Sat",
                "[Mon-Fri 7-9, Mon-Fri 16-19, Sat 10-14]",
                "{weekdays: [7-9, 16-19], Sat: 10-14}",
            ],
            list_intervals(WEEKDAYS, 7, 2) + list_intervals(WEEKDAYS, 16, 3) + list_intervals([5], 10, 4),
        ),
    ],
)
def test_natural_spellings_are_equivalent_and_their_text_parses_back(spellings, expected_intervals):
    for spelling in spellings:
        schedule = load_schedule(spelling)
        assert list(schedule.intervals) == sorted(expected_intervals), spelling
        assert parse_schedule(str(schedule)) == schedule, spelling


@pytest.mark.parametrize(
    ("yaml_text", "expected_message"),
    [
        ("Mon-Fri 9-5", "9-5 is ambiguous"),
        ("22:00-06:00 and weekends", "is ambiguous"),
        ("[Mon-Fri, 07:00-19:00]", "one entry has only days"),
        ("Mon 08:00", "expected days or a range of hours at '08:00'"),
        ("Mon-Fry 8-18", "expected days or a range of hours at '-fry 8-18'"),
        ("Mon 08:00-25:00", "got '25:00'"),
        ("08:60-09:00", "got '08:60'"),
        ("13pm-2pm", "got '13pm'"),
        ("08:00-18:00 CET", "at 'cet'"),
        ("false", "expected days and hours, got false"),
        ("[]", "got 0"),
        ("','", "has no days or hours"),
        ("{days: 1-5, hours: 8-18}", "expected the names of days, got '1-5'"),
        ("{days: []}", "expected days or hours for 'days'"),
        ("{days: Mon, from: 08:00}", "unexpected key 'from'"),
        ("{days: Mon, Tue}", "expected days or hours for 'Tue'"),
        ("Mon " * 600, "expected 1 to 2000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_or_ambiguous_schedule_is_rejected_with_its_key(yaml_text, expected_message):
    with pytest.raises(UserError, match=r"alarms\.full\.active: ") as error:
        load_schedule(yaml_text)
    assert expected_message in str(error.value)
    assert error.value.remedy


def test_random_text_gives_valid_intervals_or_a_user_error():
    generator, schedules = random.Random(0), []
    words = [
        "mon",
        "Sat",
        "-",
        "-",
        " ",
        "to",
        ":",
        ":00",
        ".",
        "h",
        "am",
        "pm",
        "noon",
        ";",
        "0",
        "7",
        "12",
        "24",
        "30",
    ]
    for _ in range(5000):
        with suppress(UserError):
            schedules.append(parse_schedule("".join(generator.choices(words, k=generator.randint(1, 7)))))
    assert len(schedules) > 100
    assert all(0 < duration_min <= 7 * 1440 for schedule in schedules for _, duration_min in schedule.intervals)


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("Sun 22:00-06:00", "2027-01-31T22:00+01:00", "2027-02-01T06:00+01:00"),
        ("Sat 22:00-06:00", "2027-03-27T22:00+01:00", "2027-03-28T06:00+02:00"),
        ("Sat 22:00-06:00", "2027-10-30T22:00+02:00", "2027-10-31T06:00+01:00"),
        ("Sun 02:30-04:00", "2027-03-28T03:00+02:00", "2027-03-28T04:00+02:00"),
    ],
)
def test_hours_follow_the_local_clock_past_midnight_and_across_daylight_saving(text, start, end):
    schedule, start_s, end_s = parse_schedule(text), int(parse_unix_s(start)), int(parse_unix_s(end))
    times_s = range(start_s - 86400, end_s + 86400, 300)
    assert [unix_s for unix_s in times_s if schedule.contains(unix_s, PARIS)] == list(range(start_s, end_s, 300))


@pytest.fixture
def set_machine_time_zone(monkeypatch):
    def set_time_zone(definition):
        monkeypatch.setenv("TZ", definition)
        time.tzset()

    yield set_time_zone
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("definition", "expected_name"),
    [("Europe/Paris", "Europe/Paris"), (":Europe/Paris", "Europe/Paris"), ("CET-1CEST,M3.5.0,M10.5.0/3", "local time")],
)
def test_machine_time_zone_follows_daylight_saving(set_machine_time_zone, definition, expected_name):
    set_machine_time_zone(definition)
    time_zone = get_machine_time_zone()
    assert str(time_zone) == expected_name
    for text in ("2027-01-31T12:00:00+01:00", "2027-10-31T02:30:00+02:00", "2027-10-31T02:30:00+01:00"):
        assert datetime.fromtimestamp(parse_unix_s(text), time_zone).isoformat() == text


def test_site_time_zone_is_its_own_or_that_of_every_occupancy_or_the_machines(set_machine_time_zone):
    set_machine_time_zone("Asia/Tokyo")
    cameras = {"gate": {"source": "0", "lines": {"door": DOOR_LINE}}}
    hall = {"hall": {"lines": ["gate/door"], "time_zone": "Europe/Paris"}}
    cases = [
        ({}, "Asia/Tokyo"),
        ({"occupancy": hall}, "Europe/Paris"),
        ({"occupancy": hall | {"shop": {"lines": ["gate/door"]}}}, "Asia/Tokyo"),
        ({"occupancy": hall, "time_zone": "UTC"}, "UTC"),
    ]
    for values, expected_name in cases:
        assert str(create_site_config(cameras=cameras, **values).get_time_zone()) == expected_name
    with pytest.raises(UserError, match=r"time_zone: expected a time zone name .* got 'Paris'"):
        create_site_config(cameras=cameras, time_zone="Paris")
