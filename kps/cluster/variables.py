"""A launcher's variables, read as people type them."""

from collections.abc import Mapping

from kps.config import untyped
from kps.errors import ConfigError

_MOST_DIGITS = 18


class Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def text(self, name: str) -> str:
        return untyped(self._environment.get(name, ""))

    def required(self, name: str) -> str:
        if not self.text(name):
            raise ConfigError(f"{name} is not set, though this task's launcher variables need it.")
        return self.text(name)

    def switch(self, name: str) -> bool:
        text = self.text(name).lower()
        if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
            raise ConfigError(f"{name} is {self.text(name)!r}, but must be 1 or 0.")
        return text in ("1", "true", "yes", "on")

    def number(
        self, name: str, *, default: int | None = None, least: int = 0, below: int | None = None
    ) -> int:
        if default is not None and not self.text(name):
            return default
        text = self.required(name)
        is_number = text.isdecimal() and len(text) <= _MOST_DIGITS
        if not is_number or int(text) < least or (below is not None and int(text) >= below):
            allowed = f"of {least} or more" if below is None else f"from {least} to {below - 1}"
            raise ConfigError(f"{name} is {text!r}, but must be a whole number {allowed}.")
        return int(text)
