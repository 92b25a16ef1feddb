"""The option `relabel`: gives a column's labels other names."""

import os
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_server.config.lookup import no_header, read_lookup, targets
from cellfeed_server.config.options import split_secrets
from cellfeed_server.config.sheets import with_missing
from cellfeed_server.dataset.columns import is_number
from cellfeed_server.dataset.matches import Match, match_of
from cellfeed_server.dataset.text import as_text, spelled_as_numbers
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Values


def _comparable(labels: pa.Array) -> pa.Array:
    """Labels that look the same are the same, however their spaces and accents were typed."""
    spaced = pc.replace_substring(pc.utf8_trim_whitespace(as_text(labels)), "\u00a0", " ")
    return pc.utf8_normalize(spaced, "NFD")


class LabelMap:
    def __init__(self, path: str) -> None:
        self._path, self.name = split_secrets(path)[0], os.path.basename(path)
        with naming(self._path):
            lookup = read_lookup(path)
            old = _comparable(lookup.old).fill_null("")
            new = with_missing(pc.utf8_trim_whitespace(as_text(lookup.new))).to_pylist()
            self._targets = targets(old.to_pylist(), new)
            if self._targets.pop("", None) is not None:
                raise DataError("a row has a new label but no old one; fill it in, since missing values stay missing")
        # For columns of numbers, where 1.0 is 1.
        listed = pa.array(list(self._targets), pa.large_string())
        self._by_number = dict(zip(spelled_as_numbers(listed).to_pylist(), self._targets, strict=True))
        self._heading, self._drops = lookup.heading, None in self._targets.values()
        self.digest = digest(repr(self._targets))
        self.has_matched = False  # Whether it has listed a label that it was applied to.

    def _keys(self, labels: pa.Array) -> list[str | None]:
        """Each label as the table would spell it."""
        keys = _comparable(labels).to_pylist()
        if self._heading is not None and self._heading not in self._targets and self._heading in keys:
            with naming(self._path):
                raise no_header(self._heading)
        return [self._by_number.get(key, key) for key in keys] if is_number(labels.type) else keys

    def apply(self, values: Values) -> Values:
        """Free text stays free text, and anything else becomes a categorical."""
        coded = values.array.dictionary_encode()
        keys = self._keys(coded.dictionary)
        if not self._targets.keys().isdisjoint(keys):
            self.has_matched = True
        pairs = zip(keys, as_text(coded.dictionary).to_pylist(), strict=True)
        labels = pa.array([key and self._targets.get(key, label) for key, label in pairs], pa.large_string())
        is_text = not pa.types.is_dictionary(values.array.type) and not is_number(values.array.type)
        array = (labels if is_text else labels.dictionary_encode()).take(coded.indices)
        if getattr(values.array.type, "ordered", False):  # A new label stands where its first old one did.
            array = pa.DictionaryArray.from_arrays(array.indices, array.dictionary, ordered=True)
        return Values(array, values.nullable or self._drops)

    def labels_in(self, array: pa.Array) -> list[str]:
        """The labels that occur in a column that has not been relabelled."""
        coded = array.dictionary_encode()
        return [key for key in self._keys(coded.dictionary.take(coded.indices.unique())) if key]

    def findings(self, column: str, labels: list[str]) -> Iterator[Finding]:
        """`labels` are those of `labels_in`, from every source."""
        if self._targets.keys().isdisjoint(labels):
            cause = (
                f"relabel {self.name} matches no label of {column!r}: its old labels are like "
                f"{some(list(self._targets)[:2])} and the column's like {some(labels[:2]) or 'none'}"
            )
            remedy = "spell them alike under the heading old, or leave the option out"
            yield Finding("unused_option", cause, remedy, Subject("column", column))

    def matches(self, column: str, labels: list[str]) -> Iterator[Match]:
        """`labels` are those of `labels_in`, each once."""
        option, found = f"relabel {column} {self.name}", set(labels)
        yield match_of(option, "labels", len(labels), [label for label in labels if label not in self._targets])
        yield match_of(option, "rows", len(self._targets), [old for old in self._targets if old not in found])
