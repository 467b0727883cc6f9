"""Tests that errors carry their cause, remedy and key path as fields."""

import pickle

import pytest

from runtime.common.errors import ErrorMessage, SettingsError, UserError
from runtime.common.schema import validate_settings
from runtime.config.editing import NOT_SAVED_ORIGIN
from runtime.config.site import SiteConfig
from runtime.web.routes.settings import format_settings_error


def test_single_argument_is_not_split():
    error = UserError("a; b.jpg is missing")
    assert (error.cause, error.remedy, str(error)) == ("a; b.jpg is missing", "", "a; b.jpg is missing")


def test_error_message_retains_its_fields_between_processes():
    message = pickle.loads(pickle.dumps(ErrorMessage("a; b", "c")))
    assert (message, message.cause, message.remedy) == ("a; b; c", "a; b", "c")


def test_settings_error_is_formatted_for_the_file_and_for_the_page():
    alarm = {"watch": "gate", "measure": "density", "above": 2}
    with pytest.raises(SettingsError) as raised:
        validate_settings(
            SiteConfig, {"cameras": {"gate": {"source": "demo"}}, "alarms": {"full": alarm}}, NOT_SAVED_ORIGIN
        )
    detail = "density needs the area of all of 'gate'"
    assert raised.value.cause == f"not saved: alarms.full.measure: {detail}"
    assert raised.value.remedy == "give area_m2, or watch a zone of a camera with ground points"
    assert (
        format_settings_error(raised.value) == "alarm full: \"People per m²\" needs the area of all of 'gate'; "
        "give its area, or watch a zone of a camera with floor points"
    )
