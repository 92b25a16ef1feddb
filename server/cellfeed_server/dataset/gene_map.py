"""The option `gene_map`: gives a source's genes other names, or drops them."""

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.ensembl import without_versions
from cellfeed_proto.errors import DataError, some
from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.keyed import digest
from cellfeed_server.config.lookup import no_header, read_lookup, targets
from cellfeed_server.config.options import split_secrets
from cellfeed_server.config.sheets import with_missing
from cellfeed_server.dataset.features import Genes
from cellfeed_server.dataset.genes import places
from cellfeed_server.dataset.matches import Match, match_of
from cellfeed_server.dataset.text import as_text, text_digest
from cellfeed_server.naming import naming

_MONTH = "(Feb|Mar|Mär|Mrz|Apr|Sept?|Oct|Okt|Nov|Dec|Dez)"
# What spreadsheets make of MARCH1, SEPT2 and 2310009E13. The worm's sep-1 and the alias Oct-4 are not among them.
_MANGLED = (
    rf"^(\d\d?[-./ ]+(?i:{_MONTH})\.?([-./ ]\d+)?|{_MONTH}[-. ]\d\d"
    r"|\d\d?[/.]\d\d?[/.]\d\d(\d\d)?|\d{4}-\d\d-\d\d([ T].*)?|\d[.,]\d+E\+\d+)$"
)
_DATE_LIKE = r"(?i)^((feb|marc?h?|apr|sept?|oct|nov|dec)-?\d\d?|\d+e\d+)$"  # The names that it does this to.
_DAY_NUMBER = r"^[34]\d{4}$"  # A date, once its cell is formatted as a number or as text.
_MANGLED_REMEDY = "a spreadsheet turns names such as MARCH1 into dates, so import the columns as text and save it again"


class GeneMap:
    """One table, for all the sources that name it. It keeps count of what it has been applied to."""

    def __init__(self, path: str) -> None:
        self._path, self.name = split_secrets(path)[0], os.path.basename(path)
        with naming(self._path):
            lookup = read_lookup(path)
            old, new = _keys(_names(lookup.old)), _names(lookup.new)
            old, new = old.drop_null(), new.filter(old.is_valid())
            if mangled := _mangled(new.drop_null()):
                raise DataError(f"its new names include {some(mangled)}; {_MANGLED_REMEDY}")
            if twice := _mangled(old, twice=True):
                raise DataError(f"its old names include {some(twice)} more than once; {_MANGLED_REMEDY}")
            pairs = targets(old.to_pylist(), new.to_pylist())
        self._old, self._new = (pa.array(list(side), pa.large_string()) for side in (pairs, pairs.values()))
        self._heading = lookup.heading
        self.digest = digest(text_digest(self._old), text_digest(self._new))
        self._mapped: dict[str, Genes] = {}
        self._touched: set[str] = set()  # The digests of the results in which some gene was listed.
        self._used = np.zeros(len(self._old), np.bool_)
        self._unlisted = self._old[:0]

    def apply(self, genes: Genes) -> Genes:
        if genes.digest not in self._mapped:
            with naming(self._path):
                self._mapped[genes.digest] = self._map(genes)
        return self._mapped[genes.digest]

    def _map(self, genes: Genes) -> Genes:
        keys = _keys(genes.names)
        if self._heading is not None and pc.any(pc.equal(keys, _keys(pa.array([self._heading]))[0])).as_py():
            raise no_header(self._heading)
        rows = places(keys, self._old)
        listed = rows >= 0
        self._used[rows[listed]] = True
        self._unlisted = pa.concat_arrays([self._unlisted, genes.names.filter(~listed)]).unique()
        if not listed.any():
            return genes
        names = pc.if_else(listed, self._new.take(pa.array(rows, mask=~listed)), genes.names)
        kept = genes.kept
        if names.null_count == len(names):
            raise DataError("it drops every gene of the source; fill in its column of new names")
        if names.null_count:
            staying = np.flatnonzero(names.is_valid())
            names, kept = names.drop_null(), staying if kept is None else kept[staying]
        mark = digest(genes.digest, text_digest(names), "" if kept is None else kept)
        self._touched.add(mark)
        return Genes(names, kept, mark, meet=len(names.unique()) < len(names))

    def touched(self, genes: Genes) -> bool:
        """Whether it listed any of the genes that it turned into these."""
        return genes.digest in self._touched

    def matches(self) -> Iterator[Match]:
        option, used = f"gene_map {self.name}", int(self._used.sum())
        yield match_of(option, "genes", used + len(self._unlisted), self._unlisted)
        yield match_of(option, "rows", len(self._old), self._old.filter(~self._used))

    def findings(self) -> Iterator[Finding]:
        """What shows that the table is not the one that was meant."""
        if not self._used.any():
            cause = (
                f"gene_map {self.name} matches no gene: its old names are like {some(self._old[:2].to_pylist())} and "
                f"the genes like {some(self._unlisted[:2].to_pylist())}"
            )
            yield Finding("unused_option", cause, "call its columns old and new, or set gene_key", MATRIX)
        elif mangled := [name for name in _mangled(self._old) if not self._used[self._old.index(name).as_py()]]:
            cause = f"gene_map {self.name} has the old names {some(mangled)}, which match no gene"
            if meant := self._unlisted.filter(pc.match_substring_regex(self._unlisted, _DATE_LIKE)).to_pylist():
                yield Finding("damaged_data", f"{cause}, and lacks {some(meant)}", _MANGLED_REMEDY, MATRIX)
            else:
                yield Finding("unmatched_rows", cause, _MANGLED_REMEDY)


def _names(column: pa.Array) -> pa.Array:
    """With blanks and the likes of NA as missing, but for the fly's gene nan."""
    texts = pc.utf8_trim_whitespace(as_text(column))
    return pc.if_else(pc.equal(texts, "nan"), texts, with_missing(texts))


def _keys(names: pa.Array) -> pa.Array:
    """What is compared: Ensembl ids have no version."""
    return without_versions(pc.utf8_trim_whitespace(names))


def _mangled(names: pa.Array, twice: bool = False) -> list[str]:
    """Numbers count only among symbols, since Entrez ids are numbers too."""
    found = pc.match_substring_regex(names, _MANGLED)
    if 2 * pc.utf8_is_digit(names).true_count < len(names):
        found = pc.or_(found, pc.match_substring_regex(names, _DAY_NUMBER))
    counts = names.filter(found).value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), int(twice))).to_pylist()
