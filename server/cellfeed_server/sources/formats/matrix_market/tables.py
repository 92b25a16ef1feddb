"""The tables of a matrix's cells and genes. A header is heeded; without one, the columns are Cell Ranger's."""

import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError
from cellfeed_proto.fields import SplitText, counts_up, split_fields
from cellfeed_proto.files import decoded, inflated
from cellfeed_server.config.sheets import Doubt, doubt_about, plain_header, typed
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import TENX_TYPES, MemoryTable, Values
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.matrix_market.matrix import unzipped
from cellfeed_server.sources.formats.matrix_market.names import BARCODES, FEATURES, TableKind, genome_folder
from cellfeed_server.sources.storage.ranged import RangedFile

# These match headings as `plain_header` gives them. Among the names of genes, the likeliest come first.
_CELL_NAMES = re.compile(r"bc_wells|(cell[_.]?)?barcodes?|cells?([_.]?(id|name)s?)?|obs_names")
_GENE_NAMES = [
    re.compile(r"((gene|feature|hgnc|mgi)[_.]?)?sym(bols?)?"),
    re.compile(r"(external_)?(gene|feature)s?[_.]?(short[_.]?)?names?|var_names"),
    re.compile(r"genes?|features?"),
    re.compile(r"names?"),
]
_GENE_IDS = re.compile(r"((ensembl[_.]?)?(gene|feature)?s?[_.]?)ids?|ensembl|accession")
_TYPES = re.compile(r"feature[_.]?types?")
_INDEX = re.compile(r"_?index|unnamed:_0")
_CHROMOSOME = re.compile(r"chr(om(osome)?)?|seqnames?")
_HEADINGS = [_CELL_NAMES, *_GENE_NAMES, _GENE_IDS, _INDEX, _CHROMOSOME]
_UNNAMED = re.compile(r"x|v\d|\d|")  # As R and pandas head columns that have no name.
_TENX_COLUMNS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
_BARCODE = r"[ACGT]{8}"
_GENE = r"(?i)^(ENS[A-Z]*G\d+|FBgn\d+|WBGene\d+|AT.G\d{5}|mt-\w+$|rp[ls]\d+$|actb$|gapdh$|malat1$)"
_CELLS_AS_ROWS = re.compile(r"rows?(.?names)?\.|cells_x_|cell_metadata")
_MOST_GENOMES = 8
_TEXT = pa.large_string()


class AxisColumns(NamedTuple):
    headings: list[str]  # Blank for a column that has none, or only R's or pandas' own.
    columns: list[pa.Array]
    row_numbers: pa.Array | None  # They are not among the columns.


class AxisTable(NamedTuple):
    """As it was read, before the matrix has shown whether its first line is a header."""

    path: str
    fields: SplitText
    lengths: tuple[int, ...]  # The numbers of rows that it may have.

    def columns(self, length: int) -> AxisColumns:
        """Without blank ones at the edges."""
        if not self.fields.first:
            return AxisColumns([""], [pa.array([], _TEXT)], None)
        has_header = length == len(self.fields.columns[0])
        columns = list(self.fields.columns) if has_header else self.fields.with_first()
        headings = [name if has_header and not _UNNAMED.fullmatch(name.lower()) else "" for name in self.fields.first]
        for edge in (0, -1):
            while len(columns) > 1 and not headings[edge] and not pc.any(pc.not_equal(columns[edge], "")).as_py():
                del headings[edge], columns[edge]
        if _INDEX.fullmatch(plain_header(headings[0])):
            headings[0] = ""
        is_numbered = counts_up(columns[0]) or (has_header and not self.fields.first[0] and _are_whole(columns[0]))
        # With no header, whole numbers in the first of Cell Ranger's columns are ids.
        are_ids = not has_header and len(columns) > 2 and (_are_types(columns[2]) or _are_intervals(columns))
        if len(columns) > 1 and not headings[0] and is_numbered and not are_ids:
            return AxisColumns(headings[1:], columns[1:], columns[0])
        return AxisColumns(headings, columns, None)

    def seeming_kind(self) -> TableKind | None:
        """By what it holds, where its name does not say."""
        columns = self.columns(self.lengths[0]).columns
        if 2 * pc.match_substring_regex(columns[0], _BARCODE).true_count > len(columns[0]):
            return BARCODES
        return FEATURES if any(map(_has_genes, columns[:2])) else None


def read_axis(file: RangedFile, most_bytes: int = -1) -> AxisTable:
    name = posixpath.basename(file.path)
    with naming(name), unzipped(file) as stream:
        data = inflated(stream, file.size) if most_bytes < 0 else stream.read(most_bytes)
        if len(data) == most_bytes:
            raise DataError("it is too large for a table of names")
        if not (text := decoded(data).replace("\N{NO-BREAK SPACE}", " ")).strip():
            return AxisTable(file.path, SplitText([], [], "\t"), (0,))
        fields = split_fields(_padded(text), "\t,;")
        # Names may hold commas themselves, as 12,34 does for a spot.
        if fields.delimiter in ",;" and ".csv" not in name and '"' not in text[:1] and not _is_a_table(fields):
            fields = split_fields(text, "\t")
    count = len(fields.columns[0])
    if _is_header(fields.first) and not (fields.first == ["0"] and counts_up(fields.with_first()[0])):
        return AxisTable(file.path, fields, (count,))
    pairs = zip(fields.first, fields.columns, strict=True)
    may_be_header = not fields.first[0] or any(_are_whole(own) and not field.isdecimal() for field, own in pairs)
    return AxisTable(file.path, fields, (count, count + 1) if may_be_header else (count + 1,))


def _is_header(first: list[str]) -> bool:
    """By its words alone. Further columns may hold such words as data, as `Peaks` is."""
    plain = [plain_header(field.removeprefix("#")) for field in first]
    is_unnamed = all(map(_UNNAMED.fullmatch, plain)) and (not any(map(str.isdecimal, plain)) or "0" in plain[:2])
    is_unnamed &= plain[:2] != ["x", "x"]  # A gene, with its name for an id.
    return is_unnamed or any(heading.fullmatch(field) for field in plain[:2] for heading in _HEADINGS)


def _is_a_table(fields: SplitText) -> bool:
    """Whether a file that is not named as CSV shows that its commas part columns."""
    if not fields.first[0] or (_is_header(fields.first) and not all(map(str.isdecimal, fields.first))):
        return True
    columns = fields.with_first()
    return (counts_up(columns[0]) and not _are_whole(columns[1])) or any(map(_has_genes, columns[:2]))


def _padded(text: str) -> str:
    """Where kinds of feature were joined, some lines of a file with tabs lack its last fields."""
    if "\t" not in text or '"' in text:
        return text
    lines = pc.split_pattern(pa.array([text.strip("\n")], _TEXT), "\n").flatten()
    tabs = pc.count_substring(lines, "\t").to_numpy()
    lacking = tabs.max() - tabs
    if _is_header(lines[0].as_py().split("\t")):
        lacking[0] = 0  # R gives its row names none.
    if not lacking.any():
        return text
    return "\n".join(line + "\t" * count for line, count in zip(lines.to_pylist(), lacking.tolist(), strict=True))


def _has_genes(column: pa.Array) -> bool:
    return bool(pc.match_substring_regex(column, _GENE).true_count)


def _are_distinct(column: pa.Array) -> bool:
    return len(column.unique()) == len(column)


def cell_axis(shape: tuple[int, int], cells: AxisTable, genes: AxisTable) -> int | None:
    """None if the tables do not fit. In a square matrix it is the columns, as in 10x's, unless a name says not."""
    for axis in (0, 1) if _CELLS_AS_ROWS.search(posixpath.basename(cells.path)) else (1, 0):
        if shape[axis] in cells.lengths and shape[1 - axis] in genes.lengths:
            return axis
    return None


def _are_whole(column: pa.Array) -> bool:
    return bool(len(column)) and bool(pc.utf8_is_digit(column[0:100]).false_count == 0)


def _are_types(column: pa.Array) -> bool:
    return not TENX_TYPES.isdisjoint(column.unique().to_pylist())


def _are_intervals(columns: list[pa.Array]) -> bool:
    """Of peaks or junctions: a chromosome, a start and an end."""
    return len(columns) > 2 and _are_whole(columns[1]) and _are_whole(columns[2])


class TypedTable(MemoryTable):
    def read(self, column: str | None, start: int, stop: int) -> Values:
        values = super().read(column, start, stop)
        return values._replace(nullable=column is not None and self._data[column].null_count > 0)


def cells_in(table: AxisTable, length: int, findings: Findings) -> MemoryTable:
    """Columns that have a heading are served."""
    headings, columns, row_numbers = table.columns(length)
    if (place := _names_of_cells(headings, columns, row_numbers is not None)) is None:
        names = row_numbers
    else:
        del headings[place]
        names = columns.pop(place)
    if length and not pc.any(pc.not_equal(names, "")).as_py():
        raise DataError(f"{posixpath.basename(table.path)}: its column of cell names is blank; fill it in")
    obs = {}
    for heading, column in zip(headings, columns, strict=True):
        if heading:
            obs[heading], doubt = _typed(heading, column, table.fields.delimiter)
            if doubt is not None:
                findings.add(doubt_about(heading, doubt))
    return TypedTable(length, names, obs)


def _names_of_cells(headings: list[str], columns: list[pa.Array], is_numbered: bool) -> int | None:
    """None if only the row numbers tell the cells apart."""
    if not headings[0]:
        return 0
    headed = [place for place, heading in enumerate(headings) if _place_of([_CELL_NAMES], [heading]) is not None]
    for place in [*headed, 0]:
        if _are_distinct(columns[place]) and (place in headed or not (is_numbered and _are_whole(columns[place]))):
            return place
    # Samples that were joined may repeat a barcode.
    return next((place for place in headed if headings[place].lower() != "cell"), None if is_numbered else 0)


def _typed(heading: str, column: pa.Array, delimiter: str) -> tuple[pa.Array, Doubt | None]:
    """An ambiguous column costs only the queries that use it."""
    with suppress(DataError):
        return typed(heading, column, delimiter)
    return column, Doubt("it has numbers such as 1,234, which can be read two ways", "save them like 1234.5", True)


def _place_of(patterns: list[re.Pattern[str]], headings: list[str]) -> int | None:
    plain = [plain_header(heading.removeprefix("#")) for heading in headings]
    return next((place for pattern in patterns for place, own in enumerate(plain) if pattern.fullmatch(own)), None)


def genes_in(table: AxisTable, length: int, symbols: AxisTable | None) -> MemoryTable:
    """With the columns that Cell Ranger's HDF5 files are given. `symbols` names a list of ids."""
    headings, fields, _ = table.columns(length)
    columns = _by_heading(headings, fields, table.fields.delimiter) if any(headings) else _by_position(fields)
    if symbols is not None and length in symbols.lengths:
        columns["name"] = symbols.columns(length).columns[0]
    ids = columns["gene_ids"]
    names = columns.pop("name", ids)
    names = pc.if_else(pc.equal(names, ""), ids, names)
    genomes = _genomes(ids, names, columns.get("feature_types")) if len(fields) > 1 else None
    if match := genome_folder(table.path):
        columns["genome"] = pa.repeat(pa.scalar(match["genome"], _TEXT), length)
    elif genomes is not None:
        columns.setdefault("genome", genomes)
    return TypedTable(length, names, columns)


def _by_position(fields: list[pa.Array]) -> dict[str, pa.Array]:
    if _are_intervals(fields):
        colon, dash = (pa.scalar(mark, _TEXT) for mark in ":-")
        return {
            "gene_ids": pc.binary_join_element_wise(pc.binary_join_element_wise(*fields[:2], colon), fields[2], dash)
        }
    for place, field in enumerate(fields[:2]):
        if len(fields) > 1 and _are_types(field):
            others = fields[:place] + fields[place + 1 :]
            fields = [others[0], others[:2][-1], field]
            break
    columns = dict(zip(_TENX_COLUMNS, fields, strict=False))
    if "feature_types" in columns:
        types = columns["feature_types"]
        columns["feature_types"] = pc.if_else(pc.equal(types, ""), pa.scalar(None, _TEXT), types)
    return columns


def _by_heading(headings: list[str], fields: list[pa.Array], delimiter: str) -> dict[str, pa.Array]:
    """The first column stands for the names or the ids, whichever no heading gives."""
    names, ids, types = (_place_of(patterns, headings) for patterns in (_GENE_NAMES, [_GENE_IDS], [_TYPES]))
    if names is None and _place_of([_CHROMOSOME], headings) == 0 and _are_intervals(fields):
        return _by_position(fields)
    if types is None:
        types = next((place for place in range(1, len(fields)) if _are_types(fields[place])), None)
    if names is None and ids == 0 and len(fields) > 1 and _has_genes(fields[1]):
        names = 1
    places = {"gene_ids": ids or 0, "name": names or 0, "feature_types": types}
    columns = {name: fields[place] for name, place in places.items() if place is not None}
    for place, (heading, column) in enumerate(zip(headings, fields, strict=True)):
        if heading and heading != "name":  # Under its own heading too, for `gene_key`.
            columns.setdefault(heading, column if place in places.values() else _typed(heading, column, delimiter)[0])
    return columns


def _genomes(ids: pa.Array, names: pa.Array, types: pa.Array | None) -> pa.Array | None:
    """With several genomes, Cell Ranger puts each gene's before both its id and its name, as in mm10___Xkr4."""
    prefixes = pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>.+?)_+ENS[A-Z]*\d"), "genome")
    prefixes = pc.coalesce(prefixes, pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>[^_]+)_"), "genome"))
    is_gene = pa.repeat(True, len(ids)) if types is None else pc.equal(types, "Gene Expression").fill_null(False)
    genomes = prefixes.filter(is_gene).unique().to_pylist()
    if None in genomes or not 1 < len(genomes) <= _MOST_GENOMES:
        return None
    for genome in genomes:
        own = names.filter(pc.and_(is_gene, pc.equal(prefixes, genome)))
        if not pc.all(pc.starts_with(own, f"{genome}_")).as_py():
            return None
    return pc.if_else(is_gene, prefixes, pa.scalar("", prefixes.type))
