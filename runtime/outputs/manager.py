"""Creation, replacement and monitoring of a site's outputs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from zoneinfo import ZoneInfo

from runtime.config.outputs import format_notify_output_name
from runtime.config.site import SiteConfig
from runtime.outputs.background_writer import BackgroundWriter
from runtime.outputs.base import Output
from runtime.outputs.notify import find_recorded_places
from runtime.state.records import Event, Record
from runtime.state.snapshot import OutputStatus, SnapshotProvider

logger = logging.getLogger(__name__)

_CONFIGURABLE_OUTPUTS = ("jsonl", "csv", "history", "mqtt", "webhook")


class OutputManager:
    """Distributes records and events to a site's outputs, and replaces an output when its settings change."""

    def __init__(self, base_directory: Path, snapshot_provider: SnapshotProvider) -> None:
        self.outputs: list[Output] = []
        """After `start`, this list is replaced and never modified, so other threads may iterate over it."""
        self.state_writers: Sequence[BackgroundWriter] = ()
        """The writers of the site's state files. They are started and monitored, but receive no records or events."""
        self._base_directory = base_directory
        self._snapshot_provider = snapshot_provider
        self._active_settings: dict[str, object] = {}
        self._is_started = False

    @property
    def writers(self) -> list[BackgroundWriter]:
        """The outputs, followed by the state writers."""
        return [*self.outputs, *self.state_writers]

    def prepare_settings(self, site: SiteConfig) -> Callable[[], None]:
        """Create the outputs of `site` that are new or changed, and return a function that switches to them.

        Invalid settings raise `UserError` here, before any running output is affected.
        """
        requested_settings = {
            name: _get_output_settings(site, name) for name in _CONFIGURABLE_OUTPUTS if getattr(site.outputs, name)
        }
        new_outputs = [
            self._create_output(site, name)
            for name, settings in requested_settings.items()
            if settings != self._active_settings.get(name)
        ]
        recorded_places = find_recorded_places(site, self._base_directory) if site.outputs.notify else frozenset()
        for target_name, target in site.outputs.notify.items():
            name = format_notify_output_name(target_name)
            requested_settings[name] = target, recorded_places
            if requested_settings[name] != self._active_settings.get(name):
                from runtime.outputs.notification_output import NotificationOutput

                new_outputs.append(NotificationOutput(target_name, target, self._snapshot_provider, recorded_places))

        def switch_outputs() -> None:
            obsolete_names = {
                name for name, settings in self._active_settings.items() if requested_settings.get(name) != settings
            }
            obsolete_outputs = {output.name: output for output in self.outputs if output.name in obsolete_names}
            for output in obsolete_outputs.values():
                output.request_stop()
            if self._is_started:
                for output in new_outputs:
                    output.start(predecessor=obsolete_outputs.get(output.name))
            self.outputs = [output for output in self.outputs if output.name not in obsolete_names] + new_outputs
            self._active_settings = requested_settings

        return switch_outputs

    def start(self) -> None:
        """Start the thread of every output and state writer."""
        self._is_started = True
        for writer in self.writers:
            writer.start()

    def enqueue_record(self, record: Record) -> None:
        """Queue `record` in every output."""
        for output in self.outputs:
            output.enqueue_record(record)

    def enqueue_event(self, event: Event) -> None:
        """Queue `event` in every output."""
        for output in self.outputs:
            output.enqueue_event(event)

    def is_congested(self) -> bool:
        """Return whether any output is congested."""
        return any(output.is_congested for output in self.outputs)

    def get_statuses(self) -> dict[str, OutputStatus]:
        """Return the status of every output and state writer, by name."""
        statuses = {output.name: OutputStatus(output.error_message, output.dropped_count) for output in self.outputs}
        return statuses | {writer.name: OutputStatus(writer.error_message) for writer in self.state_writers}

    def report_losses(self, backlog_is_persisted: bool) -> bool:
        """Log the data that the stopped writers could not write, and return True if nothing was lost.

        If `backlog_is_persisted` is true, undelivered events are in the alarm state file and do not count as lost.
        """
        losses = []
        for output in self.outputs:
            undelivered_count = output.count_undelivered_items()
            lost_count = undelivered_count + output.dropped_count
            if output.persists_backlog and backlog_is_persisted:
                if undelivered_count:
                    logger.warning("%s: %d events are saved for the next start", output.name, undelivered_count)
            elif lost_count or (output.error_message and not output.persists_backlog):
                losses.append((output.name, output.error_message or f"{lost_count} items were not written"))
        losses += [(writer.name, writer.error_message) for writer in self.state_writers if writer.error_message]
        for name, message in losses:
            logger.warning("%s: %s", name, message)
        return not losses

    def _create_output(self, site: SiteConfig, name: str) -> Output:
        settings = getattr(site.outputs, name)
        if name in ("jsonl", "csv"):
            from runtime.outputs.text_files import CsvOutput, JsonLinesOutput

            return (CsvOutput if name == "csv" else JsonLinesOutput)(self._base_directory / settings)
        if name == "history":
            from runtime.outputs.history_writer import HistoryWriter

            return HistoryWriter(self._base_directory / settings.path, settings, _get_time_zone_name(site))
        if name == "mqtt":
            from runtime.outputs.mqtt import MqttPublisher

            return MqttPublisher(settings, site.device, self._snapshot_provider, self._base_directory)
        from runtime.outputs.webhook import WebhookSender

        return WebhookSender(settings)


def _get_output_settings(site: SiteConfig, name: str) -> object:
    """Return all settings on which the output `name` depends. MQTT's topics and last will contain the device name."""
    site_settings = {"mqtt": site.device, "history": _get_time_zone_name(site)}
    return getattr(site.outputs, name), site_settings.get(name)


def _get_time_zone_name(site: SiteConfig) -> str | None:
    """Return the IANA name of the time zone of `site`, or None if it is a machine's zone without a name."""
    time_zone = site.get_time_zone()
    return time_zone.key if isinstance(time_zone, ZoneInfo) else None
