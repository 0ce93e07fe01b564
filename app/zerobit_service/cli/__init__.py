"""The `zerobit` command line: its command table and entry point. Commands import heavy modules lazily."""

import atexit
import gc
import inspect
import logging
import re
import signal
import sys
from collections.abc import Callable

import typer

from zerobit.errors import ZerobitError
from zerobit_service.cli import (
    catalog_commands,
    demo_command,
    history_commands,
    learning_commands,
    model_commands,
    quality_commands,
    search_command,
    serve_command,
    transfer_commands,
    workspace_commands,
)
from zerobit_service.cli.catalog_access import add_catalog_options
from zerobit_service.runtime.gc_control import raise_gc_threshold

# Command names are public interface. `zerobit --help` lists them in this order.
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo_command.run_demo,
    "train": model_commands.train_model,
    "evaluate": model_commands.evaluate_model,
    "encode": model_commands.encode_items,
    "classify": model_commands.classify_items,
    "serve": serve_command.serve_catalog,
    "import": transfer_commands.import_items,
    "search": search_command.search_items,
    "export": transfer_commands.export_items,
    "backup": transfer_commands.back_up_catalog,
    "restore": transfer_commands.restore_catalog,
    "learn": learning_commands.fit_classifier,
    "confirm": quality_commands.confirm_labels,
    "review": learning_commands.list_review_items,
    "label-issues": learning_commands.list_label_issues,
    "merge": learning_commands.merge_classes,
    "discover": learning_commands.discover_clusters,
    "audit": quality_commands.draw_audit,
    "quality": quality_commands.print_quality,
    "policy": quality_commands.set_or_print_policy,
    "history": history_commands.list_history,
    "revert": history_commands.revert_event,
    "retrain": learning_commands.retrain_model,
    "swap": catalog_commands.swap_model,
    "refit": catalog_commands.refit_hash,
    "compact": catalog_commands.compact_catalog,
    "jobs": catalog_commands.list_or_cancel_jobs,
    "info": catalog_commands.print_info,
}

app = typer.Typer(
    help="Classify and retrieve classes that have no training examples, with 64-bit codes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command in COMMANDS.items():
    parameters = inspect.signature(command).parameters
    is_catalog_command = "database_url" in parameters and "catalog" not in parameters
    app.command(command_name)(add_catalog_options(command) if is_catalog_command else command)
app.add_typer(workspace_commands.app, name="catalogs")


def _convert_options_to_flags(message: str) -> str:
    """Replace the library's "the 'id_column' option" in `message` with the flag, `--id-column`."""
    return re.sub(r"[Tt]he '(\w+)' option", lambda match: f"--{match[1].replace('_', '-')}", message)


class _StderrLogHandler(logging.Handler):
    """Prints the library's log records. A progress bar replaces `sys.stderr`, so it is looked up for every record."""

    def emit(self, record: logging.LogRecord) -> None:
        print(_convert_options_to_flags(record.getMessage()), file=sys.stderr)


def _skip_final_gc() -> None:
    """Freeze the heap to speed up the exit, unless triton is loaded.

    The CUDA build of torch loads triton, which would report the frozen objects as leaks.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    raise_gc_threshold()
    atexit.register(_skip_final_gc)
    logger = logging.getLogger("zerobit")
    logger.handlers = [_StderrLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    # SystemExit unwinds the stack, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    try:
        app()
    except (ZerobitError, OSError) as error:
        sys.exit(f"Error: {_convert_options_to_flags(str(error))}")
