"""The report on a set of still images, which have counts and a total but no time axis."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runtime.common.interval import TARGET_COVERAGE
from runtime.common.quality_flags import serialize_flags
from runtime.common.rounding import format_rounded_count
from runtime.counting.counter import Counter
from runtime.pipeline.photo_regions import PhotoRegion
from runtime.pipeline.photos import PhotoCount, PhotoSet, count_photos
from runtime.report.images import ImageMode, render_heads_jpeg
from runtime.report.templating import create_environment
from runtime.state.records import round_optional

_MAX_ILLUSTRATED_PHOTOS = 100


@dataclass
class PhotoReport:
    """The figures of each image, and the annotated JPEG of the first `_MAX_ILLUSTRATED_PHOTOS`."""

    model: str
    image_mode: ImageMode
    photo_set: PhotoSet = field(default_factory=PhotoSet)
    jpegs: dict[Path, bytes] = field(default_factory=dict)
    has_regions: bool = False

    @property
    def peak_photo(self) -> PhotoCount | None:
        """The image with the highest count, or None if no image was counted."""
        counted_photos = (photo for photo in self.photo_set.photos if photo.count is not None)
        return max(counted_photos, key=lambda photo: photo.count or 0, default=None)

    def add_photos(self, counter: Counter, regions: Mapping[Path, PhotoRegion]) -> None:
        """Count each image in `regions` within its region."""
        for path, frame, result in count_photos(counter, regions, self.photo_set):
            outlines = regions[path].outlines
            self.has_regions |= bool(outlines)
            if self.image_mode != "none" and len(self.jpegs) < _MAX_ILLUSTRATED_PHOTOS:
                self.jpegs[path] = render_heads_jpeg(frame, result, outlines, self.image_mode == "blurred")

    def render_html(self, title: str | None = None) -> bytes:
        """Return the report as a UTF-8 HTML document, with `title` as its heading if it is given."""
        environment = create_environment()
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        html = environment.get_template("photos.html").render(
            report=self,
            title=title or "Crowd report",
            photo_set=self.photo_set,
            format_count=format_rounded_count,
            coverage=f"{TARGET_COVERAGE:.0%}",
        )
        return html.encode(errors="replace")

    def to_json(self) -> str:
        """Return the one-line summary that `--json` prints."""
        photo_set, peak = self.photo_set, self.peak_photo
        fields = {
            "total": round_optional(photo_set.total_count),
            "total_interval": photo_set.total_interval,
            "peak": round_optional(peak.count) if peak else None,
            "peak_interval": peak.interval if peak else None,
            "place": str(peak.path) if peak else None,
            "model": self.model,
            "photos": [
                {"source": str(photo.path), "count": round_optional(photo.count), "interval": photo.interval}
                | serialize_flags(photo.quality_flags)
                | {"error": photo.error}
                for photo in photo_set.photos
            ],
            **serialize_flags(photo_set.quality_flags),
        }
        return json.dumps(fields, allow_nan=False)
