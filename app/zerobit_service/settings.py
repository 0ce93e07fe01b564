"""The service's settings. Each is a flag of `zerobit serve` and a `ZEROBIT_*` environment variable."""

from __future__ import annotations  # so that inspect.signature works without the TYPE_CHECKING imports

import ipaddress
import os
import secrets
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from zerobit.errors import InvalidInput

if TYPE_CHECKING:
    from zerobit_service.api_keys import ApiKey
    from zerobit_service.catalog.facade import Catalog
    from zerobit_service.workspace.facade import Workspace


def _split_on_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _normalize_root_path(path: Any) -> str:
    """Return `path` with a leading slash and no trailing slash, or "" for the root."""
    return f"/{path}".replace("//", "/").rstrip("/")


_CATALOG_OPTION_NAMES = "database_url", "keep_features", "learn", "migration_backup", "device"
CommaSeparatedList = Annotated[list[str], NoDecode, BeforeValidator(_split_on_commas)]


class Settings(BaseSettings):
    """Catalog and server settings. A constructor argument overrides its `ZEROBIT_*` environment variable."""

    model_config = SettingsConfigDict(env_prefix="ZEROBIT_", env_ignore_empty=True)

    directory: Path | None = None
    model: Path | None = None
    database_url: str | None = Field(default=None, repr=False)
    ray_address: str | None = None
    shards: int | None = Field(default=None, ge=1, le=4_096)
    keep_features: bool = True
    learn: bool = True
    migration_backup: bool = True
    device: str | None = None

    workspace: Path | None = None
    catalog: str | None = None  # of the workspace: the default one of a server, or the one that a command acts on
    idle_seconds: float = Field(default=600, gt=0)
    max_loaded: int = Field(default=256, ge=1)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65_535)
    root_path: Annotated[str, BeforeValidator(_normalize_root_path)] = ""
    workers: int = Field(default=1, ge=1)
    api_key: CommaSeparatedList = Field(default=[], repr=False)
    read_key: CommaSeparatedList = Field(default=[], repr=False)
    key_file: Path | None = None
    named_keys: Path | None = None
    allow_keyless: bool = False
    allowed_host: CommaSeparatedList = []
    max_requests: int = Field(default=256, ge=1)
    max_upload_gib: float = Field(default=64, gt=0)
    access_log: bool = False

    @classmethod
    def from_flags(cls, **flags: Any) -> Settings:
        """Build settings from CLI flags. A flag that is None falls back to the environment, then the default."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])
            raise InvalidInput(f"--{name.replace('_', '-')} or ZEROBIT_{name.upper()}: {first_error['msg']}.") from None

    def open_catalog(self, concurrent: bool = True) -> Catalog:
        from zerobit_service.catalog.facade import Catalog

        options = self.model_dump(include={*_CATALOG_OPTION_NAMES, "ray_address", "shards"})
        return Catalog.open(self.directory, self.model, concurrent=concurrent, **options)

    def open_workspace(self, concurrent: bool = True, create: bool = True) -> Workspace:
        from zerobit_service.workspace.facade import Workspace

        if self.directory and self.workspace:
            raise InvalidInput("Give either a catalog's directory or --workspace, not both.")
        if self.model:
            raise InvalidInput(
                "--model does not apply to a workspace. Use `zerobit catalogs create NAME --from MODEL`."
            )
        if self.ray_address:
            raise InvalidInput("A workspace cannot use Ray. Serve a catalog that needs shards by itself.")
        options = self.model_dump(include={*_CATALOG_OPTION_NAMES, "idle_seconds", "max_loaded"})
        return Workspace.open(self.workspace or self.directory, concurrent=concurrent, create=create, **options)

    def open_for_serving(self) -> Catalog | Workspace:
        from zerobit_service.workspace.facade import precompile_kernels

        if not self.workspace:
            return self.open_catalog()
        with ExitStack() as exit_stack:
            workspace = exit_stack.enter_context(self.open_workspace())
            precompile_kernels(workspace)
            exit_stack.pop_all()
            return workspace

    def load_api_keys(self) -> list[ApiKey]:
        """Return all keys. Of two with the same secret, the later applies. Creates `key_file` if it does not exist."""
        from zerobit_service import api_keys
        from zerobit_service.contract.request import Permission

        file_secrets = [read_or_create_api_key(self.key_file)] if self.key_file else []
        named_keys = api_keys.read_named_keys(self.named_keys) if self.named_keys else []
        keys = [
            *api_keys.name_keys("read-key", self.read_key, Permission.READ),
            *api_keys.name_keys("api-key", self.api_key, Permission.WRITE),
            *api_keys.name_keys("key-file", file_secrets, Permission.WRITE),
            *named_keys,
        ]
        api_keys.check_keys(keys, named_keys)
        return keys

    def validate_for_serving(self) -> None:
        """Reject a non-loopback host without keys, several workers without PostgreSQL, and conflicting settings."""
        if self.catalog is not None:
            from zerobit_service.contract.workspace import validate_catalog_name

            validate_catalog_name(self.catalog)
            if not self.workspace:
                raise InvalidInput("--catalog names a catalog of a workspace. Give --workspace too.")
        if not (self.load_api_keys() or self.allow_keyless or _is_loopback(self.host)):
            raise InvalidInput(
                f"Serving on {self.host!r} without a key would let anyone who can reach it change the catalog. "
                "Set ZEROBIT_API_KEY or --key-file, or pass --allow-keyless."
            )
        if self.workers > 1 and not self.database_url:
            raise InvalidInput("One process owns an embedded catalog. Several workers need ZEROBIT_DATABASE_URL.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_or_create_api_key(path: Path) -> str:
    """Read the key from `path`, generating it first if the file does not exist.

    The file is created by an atomic hard link, so replicas that start concurrently read the same key.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
            os.link(file.name, path)
    return path.read_text(encoding="utf-8-sig").strip()
