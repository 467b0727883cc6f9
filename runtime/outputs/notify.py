"""Operations on notification targets for the other packages. Importing this module does not import Apprise."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from runtime.common.errors import UserError
from runtime.config.outputs import format_notify_output_name
from runtime.config.site import SiteConfig
from runtime.config.values import find_environment_variables
from runtime.config.variables import resolve_source
from runtime.outputs.base import Output

if TYPE_CHECKING:
    from runtime.outputs.notification_output import NotificationOutput


def check_targets(site: SiteConfig) -> None:
    """Raise `UserError` if a target of `site` is invalid, without sending. A URL with an unset variable is skipped."""
    if not site.outputs.notify:
        return
    from runtime.outputs.notification_output import create_sender

    for name, settings in site.outputs.notify.items():
        if all(map(os.environ.get, find_environment_variables(settings.url))):
            create_sender(name, settings)


def send_test_message(outputs: Iterable[Output], target_name: str) -> None:
    """Send a test message to the target `target_name` among the running `outputs`, or raise `UserError`. It blocks."""
    output = next((output for output in outputs if output.name == format_notify_output_name(target_name)), None)
    if output is None:
        raise UserError(f"there is no notification target {target_name!r}", "use a name under outputs.notify")
    cast("NotificationOutput", output).send_test_message()


def find_recorded_places(site: SiteConfig, base_directory: Path) -> frozenset[str]:
    """Return the places of `site` that are counted from files instead of live. A looped video counts as live."""
    recorded_cameras = {
        name
        for name, camera in site.cameras.items()
        if not camera.loop and not resolve_source(camera.source, base_directory).is_live
    }
    return frozenset(
        place for place, cameras in site.get_place_cameras().items() if recorded_cameras.issuperset(cameras)
    )
