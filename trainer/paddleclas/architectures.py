"""What the keys of a PaddleClas config mean for the model that it names."""

from typing import Any

from trainer.models.paddleclas.catalogue import Counterpart, Row, find, names, rows
from trainer.paddleclas.architecture_options import RENAMED_PARAMETERS, Option, translate

__all__ = [
    "Counterpart",
    "Option",
    "Row",
    "find",
    "names",
    "parameter_name_parts",
    "rows",
    "translate_option",
]


def translate_option(architecture: str, key: str, value: Any) -> Option:
    """What becomes of one further key of the Arch section. Its args replace the counterpart's."""
    return translate(architecture, _family(architecture), key, value)


def parameter_name_parts(architecture: str, part: str) -> tuple[str, ...]:
    """The substrings of the counterpart's parameter names that one word of no_weight_decay_name means."""
    return RENAMED_PARAMETERS.get(_family(architecture), {}).get(part, (part,))


def _family(architecture: str) -> str:
    row = rows().get(architecture)
    return row.family if row else ""
