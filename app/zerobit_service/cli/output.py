"""Terminal output. Results go to standard output, and progress goes to standard error."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import typer

from zerobit.common.progress import StageProgressCallback


def print_json(response: Mapping[str, Any]) -> None:
    typer.echo(json.dumps(response, indent=2, ensure_ascii=False))


@contextmanager
def show_progress_bar() -> Iterator[StageProgressCallback]:
    """Yield a progress callback. It draws a bar if standard error is a terminal, and otherwise one line per stage."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task_id = progress_bar.add_task("", total=1)

        def report_progress(stage: str, fraction: float) -> None:
            if not console.is_terminal and stage != progress_bar.tasks[0].description:
                console.print(stage, markup=False, highlight=False)
            progress_bar.update(task_id, description=stage, completed=fraction)

        yield report_progress
