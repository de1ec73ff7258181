"""Imports the packages of the extra `media`."""

import importlib
from typing import Any

from oneshape.core.errors import ConfigError

_PACKAGES = {"PIL": "Pillow", "av": "PyAV"}


def load(module: str) -> Any:
    """A module of Pillow or PyAV."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = _PACKAGES[module.partition(".")[0]]
        raise ConfigError(
            f"media files need {package}, which is not installed. Run `pip install 'oneshape[media]'`."
        ) from error
