"""The pool of a site's counters, in which cameras that use the same model share one counter."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.config.site import SiteConfig

if TYPE_CHECKING:
    from runtime.backends.model_file import ModelFile
    from runtime.counting.counter import Counter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CounterKey:
    """The settings that identify a counter in the pool."""

    model: Path
    precision: str
    max_side: int | None

    @classmethod
    def from_site(cls, site: SiteConfig, base_directory: Path, camera: str | None = None) -> "CounterKey":
        """Return the key of the counter for `camera`, or of the site's default counter if `camera` is None."""
        return cls(site.get_model_path(base_directory, camera).resolve(), site.precision, site.max_side)


def resolve_precision(model: "ModelFile", requested_precision: str) -> str:
    """Return `requested_precision`, or "auto" if it is "int8" and `model` does not support INT8.

    A site has one precision setting for all of its models, so an unsupported value is not an error.
    """
    if requested_precision == "int8" and not model.info.takes_int8:
        logger.info("%s has no INT8, so its fastest available precision is used", model.path.name)
        return "auto"
    return requested_precision


def load_counter(key: CounterKey) -> "Counter":
    """Create the counter for `key` without waiting for an engine to be built."""
    from runtime.backends.engine_cache import is_engine_file
    from runtime.backends.model_file import ModelFile
    from runtime.counting.counter import Counter

    precision = key.precision
    if precision == "int8" and not is_engine_file(key.model):
        precision = resolve_precision(ModelFile.load(key.model), precision)
    counter = Counter(key.model, precision, key.max_side, wait_for_engine=False)
    logger.info("%s: %s", key.model.name, counter.description)
    return counter


class CounterPool:
    """Loads one counter for each `CounterKey` that the site's cameras use.

    `default_counter` serves the site's initial default model. The caller owns it, so the pool never closes it.
    """

    def __init__(self, site: SiteConfig, base_directory: Path, default_counter: "Counter") -> None:
        self._base_directory = base_directory
        self._default_counter = default_counter
        self._counters = {CounterKey.from_site(site, base_directory): default_counter}

    def load_camera_counters(self, site: SiteConfig) -> "dict[str, Counter]":
        """Return the counter of each camera of `site` by name. Loading a new model may take seconds."""
        keys = {name: CounterKey.from_site(site, self._base_directory, name) for name in site.cameras}
        for key in keys.values():
            if key not in self._counters:
                self._counters[key] = load_counter(key)
        return {name: self._counters[key] for name, key in keys.items()}

    def release_unused(self, in_use: "Iterable[Counter]" = ()) -> list[Callable[[], None]]:
        """Remove the counters that are not `in_use`, and return their `close` methods for the inference thread."""
        retained = [self._default_counter, *in_use]
        unused_keys = [key for key, counter in self._counters.items() if counter not in retained]
        return [self._counters.pop(key).close for key in unused_keys]
