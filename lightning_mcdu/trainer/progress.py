"""A progress bar that matches the Trainer's own."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

lazy from rich.markup import escape

from lightning_mcdu.scoring import progress
from lightning_mcdu.trainer.namespaces import Trainer, get_classes

_REFRESH_SECONDS = 0.1


def get_progress_bar(trainer: Trainer) -> progress.ProgressBar:
    """Return no bar if the Trainer shows none, a row in its Rich display if it has one, or else a tqdm bar."""
    bar = trainer.progress_bar_callback
    if bar is None or not trainer.is_global_zero or not getattr(bar, "is_enabled", True):
        return progress.open_null_bar
    return (
        partial(_open_rich_row, bar)
        if isinstance(bar, get_classes("callbacks", "RichProgressBar"))
        else progress.open_text_bar
    )


@contextmanager
def _open_rich_row(bar: Any, title: str, total: int | None) -> Iterator[progress.Advance]:
    display = bar.progress
    if display is None:
        with progress.open_text_bar(title, total) as advance_text_bar:
            yield advance_text_bar
        return
    next_refresh = perf_counter() + progress.DELAY_SECONDS
    task_id = display.add_task(escape(title), total=total or math.inf, visible=False)

    def advance(batch_count: int) -> None:
        nonlocal next_refresh
        display.advance(task_id, batch_count)
        if perf_counter() >= next_refresh:
            display.update(task_id, visible=True, refresh=True)
            next_refresh = perf_counter() + _REFRESH_SECONDS

    try:
        yield advance
    finally:
        display.remove_task(task_id)
