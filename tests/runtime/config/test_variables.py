"""Tests of the site file's variables and of the secrets file."""

from pathlib import Path

import pytest

from runtime.common.errors import UserError
from runtime.common.yaml_loader import parse_yaml
from runtime.config.loading import validate_site
from runtime.config.secrets_file import get_secrets_path, read_site_secrets, update_secrets
from runtime.config.values import find_environment_variables
from runtime.config.variables import reject_new_variables, resolve_secret, resolve_source

CAMERAS = "cameras: {east: {source: demo}}\n"
PASSWORD = """ p@ss/%41 #"'${HOME}\\ é"""


def parse_site(text, allow_unset=False, **secrets):
    return validate_site(parse_yaml(text, "site.yaml"), "site.yaml", secrets, allow_unset)


def test_variables_expand_in_text_paths_numbers_and_lists(monkeypatch):
    monkeypatch.setenv("STATION", "north")
    site = parse_site(
        CAMERAS
        + """
device: ${STATION}
groups: {all: ["${PLACE}"]}
alarms: {full: {watch: "${PLACE}", above: "${LIMIT}"}}
outputs:
  csv: ${STATION}-{date}.csv
  mqtt: {host: "${BROKER}", port: "${PORT}", tls: "${TLS}", topic: "sites/${STATION}"}
""",
        STATION="overridden by the environment",
        PLACE="east",
        LIMIT="12.5",
        BROKER="localhost",
        PORT="8883",
        TLS="true",
    )
    mqtt = site.outputs.mqtt
    assert (site.device, site.groups, site.outputs.csv) == ("north", {"all": ["east"]}, Path("north-{date}.csv"))
    assert (site.alarms["full"].watch, site.alarms["full"].above) == ("east", 12.5)
    assert (mqtt.host, mqtt.port, mqtt.tls, mqtt.topic) == ("localhost", 8883, True, "sites/north")


def test_unset_variable_is_rejected_with_its_key_unless_allowed():
    text = CAMERAS + "outputs: {mqtt: {host: '${UNSET_BROKER}'}}"
    with pytest.raises(UserError, match=r"site\.yaml: outputs\.mqtt\.host: the variable UNSET_BROKER is not set"):
        parse_site(text)
    assert parse_site(text, allow_unset=True).outputs.mqtt.host == "${UNSET_BROKER}"
    with pytest.raises(UserError, match="smoothing_s: the variable UNSET_NUMBER is not set"):
        parse_site(CAMERAS + "smoothing_s: ${UNSET_NUMBER}", allow_unset=True)


def test_expanded_value_is_validated():
    with pytest.raises(UserError, match="open to the network"):
        parse_site(CAMERAS + "outputs: {web: {host: '${HOST}'}}", HOST="0.0.0.0")


def test_names_and_references_to_them_are_literal():
    site = parse_site("cameras: {'${HOME}': {source: demo}}\nalarms: {full: {watch: '${HOME}', above: 1}}")
    assert list(site.cameras) == [site.alarms["full"].watch] == ["${HOME}"]


def test_edit_cannot_introduce_a_variable():
    old_values = {"device": "${STATION}", "cameras": {"east": {"source": "demo"}}}
    reject_new_variables(old_values, old_values | {"cameras": {"east": {"source": "rtsp://u:${NEW}@h"}}}, "edit")
    with pytest.raises(UserError, match=r"alarms\.full\.measure: .* allowed only in the site file"):
        reject_new_variables(old_values, old_values | {"alarms": {"full": {"measure": "${HOME}"}}}, "edit")


def test_secrets_are_resolved_literally_and_never_displayed():
    text = """
cameras: {east: {source: "rtsp://u:${SECRET}@localhost/${KEY}"}}
outputs: {mqtt: {host: localhost, username: "${UNSET_USER}", password: "${SECRET}"}}
"""
    site = parse_site(text, SECRET="a@%41${HOME}", KEY="stream-key")
    source = resolve_source(site.cameras["east"].source)
    assert source.target == "rtsp://u:a%40%2541%24%7BHOME%7D@localhost/stream-key"
    assert resolve_secret(site.outputs.mqtt.password) == "a@%41${HOME}"
    assert "stream-key" not in f"{site!r} {source!r}"
    assert find_environment_variables(site) == {"UNSET_USER"}
    assert site == parse_site(text, SECRET="a@%41${HOME}", KEY="stream-key")
    assert site.cameras != parse_site(text, SECRET="changed", KEY="stream-key").cameras


def test_secrets_file_is_private_and_retains_other_lines(tmp_path):
    site_path = tmp_path / "north.yaml"
    path = get_secrets_path(site_path)
    assert (path.name, read_site_secrets(site_path)) == ("north.secrets.env", {})
    path.write_text("# The broker\nMQTT=one\nOLD=two\nCAMERA=three")
    update_secrets(path, {"CAMERA": PASSWORD, "OLD": None})
    assert read_site_secrets(site_path) == {"MQTT": "one", "CAMERA": PASSWORD}
    assert path.read_text().startswith("# The broker\n")
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(UserError, match="line break"):
        update_secrets(path, {"CAMERA": "a\nOTHER=b"})


def test_secret_with_punctuation_in_query_is_not_parsed_as_part_of_the_address():
    site = parse_site("cameras: {east: {source: 'http://camera:80/video?password=${KEY}'}}", KEY="p@ss${UNSET}")
    assert resolve_source(site.cameras["east"].source).target == "http://camera:80/video?password=p@ss$%7BUNSET%7D"


@pytest.mark.parametrize("address", ["rtmp://camera:${PORT}/live/${KEY}", "${KEY}"])
def test_address_error_shows_the_reference_instead_of_the_secret(address):
    secret = "ftp://camera/private" if address == "${KEY}" else "private"
    site = parse_site(f"cameras: {{east: {{source: '{address}'}}}}", KEY=secret, PORT="99999")
    with pytest.raises(UserError, match="KEY") as error:
        resolve_source(site.cameras["east"].source)
    assert "private" not in str(error.value)
