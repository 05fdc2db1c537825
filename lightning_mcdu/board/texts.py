"""Access and search the strings of an export without decoding all of them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lightning_mcdu.board.storage import Array
from lightning_mcdu.errors import MCDropoutError


class TextColumn:
    """Strings as ``reporting.arrays.encode_texts`` stores them.

    Args:
        utf8: ``[bytes]``, all strings joined.
        lengths: ``[strings]``, in characters.

    Example:
        >>> column = TextColumn(np.frombuffer("caféteapot".encode(), np.uint8), np.array([4, 3, 3]))
        >>> column[1], column.search("t").tolist(), column.search("ap").tolist()
        ('tea', [False, True, True], [False, False, False])
    """

    def __init__(self, utf8: Array, lengths: Array) -> None:
        self._utf8 = utf8
        self._char_offsets = np.concatenate([[0], np.cumsum(lengths)])
        self._offsets = self._char_offsets
        if self._offsets[-1] != len(utf8):  # some characters have continuation bytes
            char_starts = np.append(np.flatnonzero(utf8 & 0xC0 != 0x80), len(utf8))
            if self._offsets[-1] != len(char_starts) - 1:
                raise MCDropoutError("The export is damaged (its texts and their lengths differ in size).")
            self._offsets = char_starts[self._offsets]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> str:
        return self._utf8[self._offsets[row] : self._offsets[row + 1]].tobytes().decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        text = self._utf8.tobytes().decode("utf-8", "surrogatepass")
        return (text[start:stop] for start, stop in pairwise(self._char_offsets.tolist()))

    def search(self, substring: str) -> Array:
        """Return a mask ``[strings]`` of those that contain the non-empty ``substring``."""
        pattern = substring.encode("utf-8", "surrogatepass")
        start_count = max(len(self._utf8) - len(pattern) + 1, 0)
        is_match = self._utf8[:start_count] == pattern[0]
        for shift, byte in enumerate(pattern[1:], 1):
            is_match &= self._utf8[shift : shift + start_count] == byte
        starts = np.flatnonzero(is_match)
        rows = np.searchsorted(self._offsets, starts, side="right") - 1
        mask = np.zeros(len(self), bool)
        mask[rows[starts + len(pattern) <= self._offsets[rows + 1]]] = True
        return mask

    def find(self, text: str) -> Array:
        """Return the rows that equal ``text``."""
        rows = np.flatnonzero(np.diff(self._char_offsets) == len(text))
        return rows[self.search(text)[rows]] if text else rows
