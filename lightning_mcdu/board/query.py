"""Parse and validate the query parameters of a request."""

import re
from collections.abc import Mapping

from lightning_mcdu.board.filters import Filters
from lightning_mcdu.board.scatter import Box
from lightning_mcdu.errors import MCDropoutError, check_choice

_OUTCOMES = {None: None, "right": False, "wrong": True}


class Query:
    """The ``parameters`` of a request. An empty value counts as absent, and an invalid one raises MCDropoutError."""

    def __init__(self, parameters: Mapping[str, str]) -> None:
        self._parameters = parameters

    def get(self, name: str) -> str | None:
        """Return the parameter ``name``."""
        return self._parameters.get(name) or None

    def get_required(self, name: str) -> str:
        """Return the parameter ``name``, which must be present."""
        if (value := self.get(name)) is None:
            raise MCDropoutError(f"The request lacks the parameter `{name}`.")
        return value

    def get_integer(self, name: str) -> int | None:
        """Return the parameter ``name`` as an integer."""
        if (value := self.get(name)) is None:
            return None
        if not re.fullmatch(r"-?\d{1,18}", value):
            raise MCDropoutError(f"`{name}` must be an integer; got {value!r}.")
        return int(value)

    def get_box(self) -> Box | None:
        """Return the selected part of the plot."""
        if (value := self.get("box")) is None:
            return None
        try:
            min_x, max_x, min_y, max_y = map(float, value.split(","))
        except ValueError:
            raise MCDropoutError(f"`box` must be four numbers, separated by commas; got {value!r}.") from None
        return min_x, max_x, min_y, max_y

    def get_filters(self) -> Filters:
        """Return the conditions on class, outcome and id."""
        check_choice("outcome", outcome := self.get("outcome"), _OUTCOMES)
        return Filters(self.get_integer("target"), self.get_integer("pred"), _OUTCOMES[outcome], self.get("id"))
