"""The schema of the site file's `cameras` section."""

from dataclasses import fields
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, SecretStr, field_validator, model_validator

from runtime.common.errors import SettingsError, UserError
from runtime.config import geometry
from runtime.config.flow import LineConfig
from runtime.config.ground import GroundConfig
from runtime.config.value_parsers import MAX_ASPECT_RATIO, MIN_ASPECT_RATIO, parse_aspect_ratio, parse_datetime
from runtime.config.values import (
    AreaM2,
    BindSecrets,
    CaseInsensitive,
    ConfigSection,
    EntryName,
    NumberToString,
    Polygon,
    SizeSetting,
    UserPath,
    create_text_validator,
)
from runtime.sources.address import ENV_VARIABLE_PATTERN, parse_fingerprint, parse_source
from runtime.sources.feed import DecoderSetting, FeedOptions, TimestampSetting

_MAX_ENTRY_COUNT = 64
_AspectRatio = Annotated[
    float, Field(ge=MIN_ASPECT_RATIO, le=MAX_ASPECT_RATIO), create_text_validator(parse_aspect_ratio)
]


class MaskConfig(ConfigSection):
    """A polygon that is excluded from every count."""

    polygon: Polygon


class ZoneConfig(MaskConfig):
    """A polygon that has its own count, and optionally its floor area in square metres."""

    area_m2: AreaM2 | None = None


class CameraConfig(ConfigSection):
    """One camera's source, preprocessing, zones, masks and lines."""

    source: Annotated[SecretStr, NumberToString, BindSecrets]
    model: UserPath | None = None
    second_opinion: bool = True
    skip_unchanged: bool = True
    max_fps: PositiveFloat | None = None
    rotate: Literal[0, 90, 180, 270] = 0
    aspect: _AspectRatio | None = None
    size: SizeSetting | None = None
    loop: bool = False
    fixed: bool = True
    decoder: Annotated[DecoderSetting, CaseInsensitive] = "auto"
    capture_size: SizeSetting | None = None
    timestamps: Annotated[TimestampSetting, CaseInsensitive] = "auto"
    certificate_sha256: Annotated[str, create_text_validator(parse_fingerprint)] | None = None
    stale_after_s: PositiveFloat = FeedOptions.stale_after_s
    frozen_after_s: PositiveFloat = FeedOptions.frozen_after_s
    started: Annotated[datetime, create_text_validator(parse_datetime), Field(strict=True)] | None = None
    every_s: PositiveFloat | None = None
    from_s: NonNegativeFloat = 0
    to_s: PositiveFloat | None = None
    area_m2: AreaM2 | None = None
    ground: GroundConfig | None = None
    zones: dict[EntryName, ZoneConfig] = Field({}, max_length=_MAX_ENTRY_COUNT)
    ignore: dict[EntryName, MaskConfig] = Field({}, max_length=_MAX_ENTRY_COUNT)
    lines: dict[EntryName, LineConfig] = Field({}, max_length=_MAX_ENTRY_COUNT)
    flow: bool = False
    usual_direction_deg: Annotated[float, Field(ge=0, le=360)] | None = None

    @field_validator("source")
    @classmethod
    def _validate_source(cls, source: SecretStr) -> SecretStr:
        """Check the syntax of `source` with a placeholder for each environment variable, which may be unset."""
        try:
            parse_source(ENV_VARIABLE_PATTERN.sub("0", source.get_secret_value()))
        except UserError as error:
            raise SettingsError(error.cause, error.remedy) from None
        return source

    @model_validator(mode="after")
    def _validate_zone_areas(self) -> "CameraConfig":
        for name, zone in self.zones.items():
            if self.ground and not self.compute_floor_area_m2(zone):
                raise SettingsError(
                    f"zone {name!r} reaches the horizon or is entirely masked, so it has no floor area",
                    "redraw it, or set its area_m2",
                    page_remedy="redraw it, or set its area",
                )
        return self

    @model_validator(mode="after")
    def _validate_flow_settings(self) -> "CameraConfig":
        if self.usual_direction_deg is not None and not self.flow:
            raise SettingsError(
                f"usual_direction_deg is {self.usual_direction_deg:g}, but flow is false", "add flow: true"
            )
        if self.needs_tracking and not self.fixed:
            raise SettingsError(
                "lines and flow require a stationary camera, but fixed is false", "remove them, or set fixed: true"
            )
        return self

    @property
    def needs_tracking(self) -> bool:
        return self.flow or bool(self.lines)

    @property
    def mask_polygons(self) -> list[geometry.Vertices]:
        return [mask.polygon for mask in self.ignore.values()]

    def get_feed_options(self) -> FeedOptions:
        return FeedOptions(**{field.name: getattr(self, field.name) for field in fields(FeedOptions)})

    def compute_floor_area_m2(self, zone: ZoneConfig) -> float | None:
        """Return the configured area of `zone`, or else its unmasked area on the ground plane, or None if unknown."""
        if zone.area_m2 or not self.ground:
            return zone.area_m2
        return self.ground.compute_area_m2(zone.polygon, self.mask_polygons)
