"""When two spellings are one label. Both sides match what a user wrote to a column's labels by this rule alone.

Text is a label letter for letter. A number is the same label in any spelling and at any precision: 0.1, "0.1", "1e-1"
and the float32 nearest to 0.1 are one.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

Number = int | float
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,29})")  # Leading zeros mark an identifier.
_DECIMAL = re.compile(rf"({_WHOLE.pattern}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?inf")
_TRUTHS = {"true": 1, "false": 0}


def spelling(label: Any) -> str:
    """A label as it is written in a request or a saved state."""
    label = label.item() if hasattr(label, "item") else label
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def as_written(numbers: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Floats as float64, where each that was rounded to float32 is again the decimal that was rounded."""
    wide = numbers.astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    rounded = (narrow == wide) & (wide != np.floor(wide))
    wide[rounded] = pa.array(narrow[rounded]).cast(pa.string()).cast(pa.float64()).to_numpy()
    return wide


def find(wanted: Iterable[Any], labels: pa.Array) -> list[int]:
    """The place of each wanted label among a column's labels, or -1."""
    if pa.types.is_large_string(labels.type) or pa.types.is_string(labels.type):
        return _among_texts(list(wanted), labels.to_pylist())
    return _among_numbers([_number(label) for label in wanted], labels.to_numpy(zero_copy_only=False))


def _number(label: Any) -> Number | None:
    if not isinstance(label, str):
        return label if isinstance(label, Number) else None
    if _WHOLE.fullmatch(label):
        return int(label)
    return float(label) if _DECIMAL.fullmatch(label) else _TRUTHS.get(label.lower())


def _among_texts(wanted: list[Any], texts: list[str]) -> list[int]:
    places = {text: place for place, text in enumerate(texts)}
    found = [places.get(spelling(label), -1) for label in wanted]
    numbers = [i for i, label in enumerate(wanted) if found[i] < 0 and isinstance(label, Number)]
    if numbers:
        # A number also finds the one text that spells it, as in a column that is numbers in only some sources.
        spelled = [_number(text) for text in texts]
        times = Counter(spelled)
        unambiguous = {number: place for place, number in enumerate(spelled) if times[number] == 1}
        for i in numbers:
            found[i] = unambiguous.get(wanted[i], -1)
    return found


def _among_numbers(wanted: list[Number | None], numbers: np.ndarray[Any, Any]) -> list[int]:
    exact = {number: place for place, number in enumerate(numbers.tolist())}
    if numbers.dtype.kind != "f":
        return [exact.get(number, -1) for number in wanted]
    written = {number: place for place, number in enumerate(as_written(numbers).tolist())}
    floats = np.array([np.nan if number is None else number for number in wanted], np.float64)
    with np.errstate(over="ignore"):
        stored = floats.astype(numbers.dtype).tolist()
    pairs = zip(stored, as_written(floats).tolist(), strict=True)
    return [exact.get(as_stored, written.get(decimal, -1)) for as_stored, decimal in pairs]
