"""A progress bar that appears only after ``DELAY_SECONDS``."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm.auto import tqdm

Advance = Callable[[int], object]  # takes the number of finished batches; 0 only refreshes the bar
ProgressBar = Callable[[str, int | None], AbstractContextManager[Advance]]  # takes a title and the number of batches

DELAY_SECONDS = 1.0


def is_interactive() -> bool:
    """Return whether a bar would go to a terminal or a notebook, and not to a log file, where it cannot be erased."""
    return "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()


@contextmanager
def open_text_bar(title: str, total: int | None) -> Iterator[Advance]:
    """Show a tqdm bar below any others, and remove it on exit."""
    with tqdm(
        desc=title, total=total, unit="batch", delay=DELAY_SECONDS, miniters=0, leave=False, dynamic_ncols=True
    ) as bar:
        yield bar.update


@contextmanager
def open_null_bar(title: str, total: int | None) -> Iterator[Advance]:
    """Show nothing."""
    yield lambda _: None
