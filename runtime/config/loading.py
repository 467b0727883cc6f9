"""Conversion of a parsed site file to validated settings."""

from collections.abc import Mapping
from typing import Any

from runtime.common.errors import SettingsError
from runtime.common.schema import validate_settings
from runtime.config.site import SiteConfig
from runtime.config.variables import create_unset_error, expand_variables, list_variables


def validate_site(values: Any, origin: object, secrets: Mapping[str, str], allow_unset: bool = False) -> SiteConfig:
    """Expand the variables in `values` and validate the result, or raise a `SettingsError`.

    Args:
        values: The parsed site file.
        origin: The file or operation that an error message names.
        secrets: The variables of the site's secrets file. The environment takes precedence over them.
        allow_unset: Whether to leave unset variables unexpanded, for a site that will run on another machine.
            A variable is still required where its reference is not a valid value, such as in a number.
    """
    expanded_values = expand_variables(values, origin, secrets, allow_unset)
    try:
        site = validate_settings(SiteConfig, expanded_values, origin, secrets)
    except SettingsError as error:
        for name, key_path in list_variables(expanded_values) if allow_unset else ():
            if key_path == error.key_path:
                raise create_unset_error(name, origin, key_path) from None
        raise
    site.set_variables(list_variables(values))
    return site
