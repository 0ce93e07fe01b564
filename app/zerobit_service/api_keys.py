"""API keys with their names, roles and catalogs, and the TOML file that defines them."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from zerobit.errors import InvalidInput
from zerobit_service.contract.request import PERMISSION_BY_ROLE, Permission, convert_validation_error
from zerobit_service.contract.values import validate_names
from zerobit_service.contract.workspace import CatalogName


@dataclass(frozen=True)
class ApiKey:
    name: str | None  # the actor in the history; None stands for every client of a service without keys
    secret: str = field(repr=False)
    permission: Permission  # the highest that it has
    catalogs: frozenset[str] | None = None  # None for all

    def can_use_catalog(self, name: str) -> bool:
        return self.catalogs is None or name in self.catalogs


class _KeyDefinition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: str
    role: Literal["read", "label", "administer"]
    catalogs: Annotated[frozenset[CatalogName], Field(min_length=1)] | None = None


def read_named_keys(path: Path) -> list[ApiKey]:
    """Read a TOML file that has one table for each key. No error message contains a secret."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        definitions = TypeAdapter(dict[str, _KeyDefinition]).validate_python(tables)
        validate_names(list(definitions), "key name")
    except ValidationError as error:
        cause = str(convert_validation_error(error)).partition(" /docs lists")[0]
        raise InvalidInput(f"{path}: {cause} A key's table has key, role and optionally catalogs.") from None
    except (OSError, ValueError, InvalidInput) as error:
        raise InvalidInput(f"Cannot read the named keys in {path}: {error}") from None
    if not definitions:  # an empty file must not turn authorisation off
        raise InvalidInput(f"{path} defines no key. Add one, or omit --named-keys.")
    return [
        ApiKey(name, definition.key, PERMISSION_BY_ROLE[definition.role], definition.catalogs)
        for name, definition in definitions.items()
    ]


def name_keys(setting_name: str, secrets: list[str], permission: Permission) -> list[ApiKey]:
    """Name the keys of a setting by their position: `api-key`, `api-key-2` and so on."""
    return [
        ApiKey(f"{setting_name}-{index + 1}" if index else setting_name, secret, permission)
        for index, secret in enumerate(secrets)
    ]


def check_keys(keys: list[ApiKey], named_keys: list[ApiKey]) -> None:
    """Raise InvalidInput for a malformed secret, or if one of `named_keys` shares its name or secret with another."""
    for key in keys:
        if not (key.secret and key.secret.isascii() and key.secret.isprintable() and " " not in key.secret):
            raise InvalidInput(f"An API key must be ASCII text without spaces, and not empty. {key.name!r} is not.")
    for key in named_keys:
        for other_key in keys:
            if other_key is not key and (other_key.name == key.name or other_key.secret == key.secret):
                raise InvalidInput(f"The keys {key.name!r} and {other_key.name!r} must differ in name and in secret.")
