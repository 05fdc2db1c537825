"""The prefix of each output's keys in a logger. Distinct datasets and outputs get distinct, valid prefixes."""

import hashlib
import re

from lightning_mcdu.record import Record

_PORTABLE_NAME = re.compile(r"[\w-]+(?:[ .][\w-]+)*", re.ASCII)
_MAX_PORTABLE_LENGTH = 60  # MLflow allows 250 characters for three names, a summary key and the logger's prefix
_MAX_SLUG_LENGTH = 40
_RESERVED_OUTPUT_NAMES = ("histogram", "picture", "queue.json", "picks.json")  # dashboards use them under a prefix


def encode_name(name: str) -> str:
    """Return a short ASCII name for ``name``. Its hash keeps it distinct, and equal in every process.

    >>> encode_name("rot+30")
    'rot_30-a373be77'
    """
    slug = re.sub(r"\W+", "_", name, flags=re.ASCII)[:_MAX_SLUG_LENGTH]
    return f"{slug}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


class KeyPrefixes:
    """Assigns the prefixes ``<callback>/<dataset>`` and ``<callback>/<dataset>/<secondary output>``.

    Args:
        callback_name: The first component of each prefix.
        is_portable: Whether keys must be short ASCII file paths, as for MLflow. Otherwise they may be any text.
    """

    def __init__(self, callback_name: str, is_portable: bool) -> None:
        self._is_portable = is_portable
        self._prefixes: dict[tuple[str, str], str] = {}  # by the parent's prefix and the name
        self._callback_name = callback_name
        self._root = self._assign_prefix("", callback_name)

    def get_outputs_by_prefix(self, result: Record) -> dict[str, Record]:
        """Return each output of ``result`` by its prefix, the primary one first."""
        prefix = self._assign_prefix(self._root, str(result.info.name))
        outputs = {prefix: result}
        for name, output in result.secondary_outputs.items():
            # Where keys are paths, a summary key is a file, so no directory can have its name.
            is_reserved = name in _RESERVED_OUTPUT_NAMES or (self._is_portable and name in result.summary)
            outputs[self._assign_prefix(prefix, name, is_reserved)] = output
        return outputs

    def convert_key(self, dataset_name: str, key: str) -> str:
        """Convert ``key``, which is ``<callback>/<dataset>/...`` with the original names, without a result at hand."""
        output_name, _, summary_key = key.removeprefix(f"{self._callback_name}/{dataset_name}/").rpartition("/")
        prefix = self._assign_prefix(self._root, dataset_name)
        return f"{self._assign_prefix(prefix, output_name) if output_name else prefix}/{summary_key}"

    def _assign_prefix(self, parent: str, name: str, is_reserved: bool = False) -> str:
        if (parent, name) not in self._prefixes:
            start = f"{parent}/" if parent else ""
            is_taken = self._normalise(start + name) in map(self._normalise, self._prefixes.values())
            is_usable = self._is_valid(name) and not is_reserved and not is_taken
            self._prefixes[parent, name] = start + (name if is_usable else encode_name(name))
        return self._prefixes[parent, name]

    def _normalise(self, prefix: str) -> str:
        """Return a form in which colliding prefixes are equal. Some filesystems and databases ignore case."""
        return prefix.lower() if self._is_portable else prefix

    def _is_valid(self, name: str) -> bool:
        if self._is_portable:
            return len(name) <= _MAX_PORTABLE_LENGTH and bool(_PORTABLE_NAME.fullmatch(name))
        return name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))
