"""MQTT discovery messages for Home Assistant."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from runtime.config.flow import FLOW_MEASURES, TOTAL_MEASURES
from runtime.config.site import SiteConfig


def make_identifier(name: str) -> str:
    """Return an ID for `name` that has only letters, digits and underscores. A hash suffix makes it unique."""
    slug = re.sub(r"[^a-z0-9]+", "_", name.lower())[:40]
    return f"{slug}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def build_discovery_messages(
    site: SiteConfig, prefix: str, build_topic: Callable[..., str]
) -> dict[str, dict[str, Any]]:
    """Return the configuration of each entity of `site`, by its discovery topic under `prefix`.

    `build_topic` converts topic levels, such as `("places", "hall")`, to the site's full MQTT topic.
    """
    node_id = make_identifier(site.device)
    common_fields = {
        "availability_topic": build_topic("status"),
        "device": {"identifiers": [f"l2hcount_{node_id}"], "name": site.device, "model": "l2hcount"},
        "origin": {"name": "l2hcount"},
    }
    messages = {}
    for component, role, entity in _iter_entities(site, build_topic):
        object_id = f"{role}_{make_identifier(entity['name'])}"
        topic = f"{prefix}/{component}/{node_id}/{object_id}/config"
        messages[topic] = entity | common_fields | {"unique_id": f"{node_id}_{object_id}"}
    return messages


def _iter_entities(site: SiteConfig, build_topic: Callable[..., str]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the component, the object ID prefix and the configuration of each entity."""
    line_groups = site.get_line_groups()
    for place, area_m2 in (site.compute_areas_m2() | dict.fromkeys(site.occupancy)).items():
        if place in line_groups:  # It has no count, and gets the sensors of a line below.
            continue
        state = {"state_topic": build_topic("places", place)}
        yield "sensor", "count", state | _build_measurement_sensor(place, "smoothed", "people", 0)
        if area_m2:
            yield "sensor", "density", state | _build_measurement_sensor(f"{place} density", "per_m2", "people/m²", 2)
        if place in site.cameras or place in site.groups:
            status = {"name": f"{place} status", "value_template": "{{ value_json.status }}"}
            yield "sensor", "status", state | status | {"entity_category": "diagnostic"}
    for place, keys in site.get_flow_measures().items():
        for key in keys:
            yield "sensor", key, {"state_topic": build_topic("places", place)} | _build_flow_sensor(place, key)
    for place in site.get_place_cameras():
        uncertainty_sensor = {
            "name": f"{place} uncertainty",
            "state_topic": build_topic("places", place),
            "value_template": "{{ value_json.uncertainty }}",
            "entity_category": "diagnostic",
        }
        yield "sensor", "uncertainty", uncertainty_sensor
    for alarm in site.alarms:
        raised_sensor = {
            "name": alarm,
            "state_topic": build_topic("alarms", alarm),
            "device_class": "safety",
            "value_template": "{{ 'cleared' if value == 'inactive' else value }}",
            "payload_on": "raised",
            "payload_off": "cleared",
        }
        unknown_sensor = {
            "name": f"{alarm} cannot be judged",  # The entity's unique ID is derived from this name.
            "state_topic": build_topic("judged", alarm),
            "device_class": "problem",
            "payload_on": "no",
            "payload_off": "yes",
        }
        yield "binary_sensor", "alarm", raised_sensor
        yield "binary_sensor", "judged", unknown_sensor


def _build_flow_sensor(place: str, key: str) -> dict[str, Any]:
    """Return the sensor of the flow measure `key`. A total retains its value while the camera is down."""
    measure, is_total = FLOW_MEASURES[key], key in TOTAL_MEASURES
    sensor = _build_measurement_sensor(f"{place} {measure.label}", key, measure.unit, 0 if is_total else 2)
    if is_total:
        sensor |= {"value_template": f"{{{{ value_json['{key}'] }}}}", "state_class": "total_increasing"}
    elif measure.unit == "°":  # This state class has a circular mean, so that 350° and 10° average to 0°.
        sensor["state_class"] = "measurement_angle"
    return sensor


def _build_measurement_sensor(name: str, field: str, unit: str, decimals: int) -> dict[str, Any]:
    """Return a sensor of the JSON key `field`. Its state is unknown, instead of 0, unless the status is `ok`."""
    return {
        "name": name,
        "value_template": f"{{{{ value_json.{field} if value_json.status == 'ok' else None }}}}",
        "unit_of_measurement": unit,
        "state_class": "measurement",
        "suggested_display_precision": decimals,
        "icon": "mdi:account-group",
    }
