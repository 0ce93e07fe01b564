"""The `serve` command. Each of its parameters is a field of `Settings`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from zerobit_service.cli.options import (
    DatabaseUrlOption,
    DeviceOption,
    InitialModelOption,
    KeepFeaturesOption,
    LocalDirectoryArgument,
)


def serve_catalog(
    directory: LocalDirectoryArgument = None,
    model: InitialModelOption = None,
    workspace: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Serve the named catalogs in this directory, which may be new."),
    ] = None,
    catalog: Annotated[
        str | None,
        typer.Option("--catalog", metavar="NAME", help="The workspace's catalog for requests that name none."),
    ] = None,
    idle_seconds: Annotated[
        float | None, typer.Option(help="Unload a workspace's catalog after this time without a request. Default: 600.")
    ] = None,
    max_loaded: Annotated[
        int | None, typer.Option(help="Beyond this many loaded catalogs, unload the least recently used. Default: 256.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to bind. Any but loopback needs an API key. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="The port to bind; 0 selects a free one. Default: 8000.")] = None,
    root_path: Annotated[
        str | None, typer.Option(metavar="/PREFIX", help="The URL prefix, behind a proxy that does not strip it.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEYS", help="Read-write API keys, comma-separated.")] = None,
    read_key: Annotated[str | None, typer.Option(metavar="KEYS", help="Read-only API keys, comma-separated.")] = None,
    key_file: Annotated[
        Path | None, typer.Option(help="A file with a read-write API key. If it is missing, one is generated.")
    ] = None,
    named_keys: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML file of API keys, each with a name, a role and catalogs."),
    ] = None,
    allow_keyless: Annotated[
        bool | None, typer.Option("--allow-keyless", help="Allow a non-loopback address without an API key.")
    ] = None,
    allowed_host: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Domain names that a keyless service accepts as Host, comma-separated."),
    ] = None,
    keep_features: KeepFeaturesOption = None,
    learn: Annotated[
        bool | None, typer.Option(help="Adapt the classes to the items in the background. Default: on.")
    ] = None,
    migration_backup: Annotated[
        bool | None, typer.Option(help="Back up a catalog in an older format before migrating it. Default: on.")
    ] = None,
    device: DeviceOption = None,
    database_url: DatabaseUrlOption = None,
    workers: Annotated[
        int | None, typer.Option(help="The number of server processes. More than 1 needs PostgreSQL. Default: 1.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Shard the index over this Ray cluster.")
    ] = None,
    shards: Annotated[int | None, typer.Option(help="The number of index shards. Default: one per Ray node.")] = None,
    max_requests: Annotated[
        int | None, typer.Option(help="The maximum number of concurrent requests; more get HTTP 503. Default: 256.")
    ] = None,
    max_upload_gib: Annotated[
        float | None, typer.Option(help="The maximum size of an import over HTTP, in GiB. Default: 64.")
    ] = None,
    access_log: Annotated[
        bool | None, typer.Option("--access-log", help="Log read requests too, not only writes and errors.")
    ] = None,
) -> None:
    """Serve the REST API and the console of a catalog, or of a workspace of named catalogs.

    Each option can also be set by an environment variable: --api-key by ZEROBIT_API_KEY, and so on. The option wins.
    """
    flags = dict(locals())  # must come first, while the only locals are the parameters
    from zerobit_service.settings import Settings

    settings = Settings.from_flags(**flags)
    settings.validate_for_serving()
    from zerobit_service.api import server

    # These signals are a service's normal shutdown, so the exit status is 0. Uvicorn re-raises them after draining.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    if settings.workers > 1:
        server.run_server_workers(settings)
    else:
        with settings.open_for_serving() as catalog_or_workspace:
            server.run_server(catalog_or_workspace, settings)
