"""Finding the places at which an adapter joins a trainer that has no interface for it."""

import importlib
import importlib.metadata
import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from oneshape.core.errors import ConfigError

logger = logging.getLogger("oneshape")


@dataclass(frozen=True)
class Trainer:
    """A trainer's package, and the version of it that the tests run."""

    name: str
    package: str
    tested: str

    def check_version(self) -> None:
        """Warns of a version that was not tested."""
        try:
            found = importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            found = "of an unknown version"  # A checkout on the path, or none at all.
        if found != self.tested:
            logger.warning(
                "oneshape is tested with %s %s, but this is %s %s.", self.name, self.tested, self.name, found
            )

    def module(self, name: str) -> Any:
        """One of the trainer's modules."""
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                raise ConfigError(f"{self.name} is not installed. {self._way_out}") from None
            raise self.lacks(f"the module {name}") from None

    def require(self, owner: Any, name: str) -> Any:
        """An attribute of one of the trainer's modules or objects."""
        if not hasattr(owner, name):
            raise self.lacks(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
        return getattr(owner, name)

    @contextmanager
    def replaced(self, owner: Any, name: str, value: Any) -> Iterator[None]:
        """Gives an attribute another value for a while."""
        before = self.require(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, before)

    def lacks(self, what: str) -> ConfigError:
        """The error for a seam that is missing."""
        return ConfigError(f"this version of {self.name} lacks {what}, which oneshape needs. {self._way_out}")

    @property
    def _way_out(self) -> str:
        return f"Install {self.package} {self.tested}."


MAXTEXT = Trainer("MaxText", "maxtext", "0.2.7")
TUNIX = Trainer("Tunix", "google-tunix", "0.1.8")
