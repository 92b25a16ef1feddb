"""Findings: what is wrong with a dataset or a query, as data. Trainers, `inspect` and `audit` all get these.

A refusal stops a query that touches its subject, unless its code is allowed. Advice is a warning.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.v1 import feed_pb2 as pb

# docs/reference.md has a row for each code. Where a list is shown, the gravest come first.
REFUSALS = (
    "same_cells",
    "census_duplicates",
    "overlapping_streams",
    "other_split",
    "renumbered_rows",
    "unserved_data",
    "unwritten_data",
    "damaged_data",
    "unlike_genes",
    "mixed_scales",
    "not_counts",
    "unmeasured_genes",
    "unmeasured_features",
    "unused_option",
    "unknown_label",
    "unknown_pattern",
    "text_order",
    "share_above_one",
    "dropped_source",
    "dropped_group",
    "unfiltered_controls",
    "misnamed_column",
    "mixed_kinds",
    "missing_numbers",
    "changed_labels",
    "changed_sampler",
    "unlike_model",
    "ranks_disagree",
    "lone_rank",
    "lost_epoch",
)
ADVICE = (
    "left_out",
    "counts_elsewhere",
    "missing_labels",
    "new_labels",
    "repeated_genes",
    "read_as",
    "unmatched_rows",
    "unmatched_pattern",
    "unstable_ids",
    "shared_slides",
    "label_on_both_sides",
    "label_on_one_side",
    "split_share",
    "poor_mixing",
    "low_coverage",
    "small_batches",
    "repeated_reads",
)
CODES = (*REFUSALS, *ADVICE)
_NAMED_SOURCES = 3


class Subject(NamedTuple):
    """A layer has the name that it is stored under, whatever the option `layer` serves it as."""

    kind: Literal["cells", "matrix", "layer", "column", "var", "obsm", "modality"]
    name: str = ""


CELLS = Subject("cells")  # Every query touches this.
MATRIX = Subject("matrix")  # Every query of any layer touches this.


@dataclass(frozen=True)
class Finding:
    """With `sources`, the cause reads on from their ids: "'a.h5ad': its raw is left out"."""

    code: str
    cause: str
    remedy: str = ""
    subject: Subject | None = None  # Of a source's finding, None means that no query touches it.
    sources: tuple[str, ...] = ()
    rows: tuple[tuple[int, int], ...] = ()  # Starts and stops in its source, if it is true of only some cells.

    def __post_init__(self) -> None:
        assert self.code in CODES, self.code

    @property
    def is_refusal(self) -> bool:
        return self.code in REFUSALS

    @property
    def severity(self) -> str:
        return "refusal" if self.is_refusal else "advice"

    @property
    def situation(self) -> str:
        """The cause, with its sources."""
        return f"{some(self.sources, _NAMED_SOURCES)}: {self.cause}" if self.sources else self.cause

    def __str__(self) -> str:
        return f"{self.situation}; {self.remedy}" if self.remedy else self.situation

    def message(self) -> pb.Finding:
        return pb.Finding(
            code=self.code,
            severity=self.severity,
            subject_kind=self.subject.kind if self.subject else "",
            subject=self.subject.name if self.subject else "",
            sources=self.sources,
            cause=self.cause,
            remedy=self.remedy,
        )

    @classmethod
    def of(cls, message: pb.Finding) -> "Finding":
        subject = Subject(message.subject_kind, message.subject) if message.subject_kind else None  # type: ignore[arg-type]
        return cls(message.code, message.cause, message.remedy, subject, tuple(message.sources))


class Refused(Error):
    """A query has refusals that it does not allow."""

    findings: tuple[Finding, ...] = ()  # Lost on the way out of a DataLoader worker, unlike the message.


def is_enough(measured: int, wanted: int) -> bool:
    """Whether so many of the wanted genes are no panel. Whole transcriptomes have 37% to 73% of their union, and what
    one of 8,000 genes lacks was filtered out as unexpressed."""
    return measured >= min(wanted / 3, 8_000)


def check_codes(codes: Iterable[str]) -> None:
    for code in codes:
        if code not in CODES:
            raise Error(f"allow has {short(code)}, which is no finding's code; {nearest(code, CODES)}")


def gathered(findings: Iterable[Finding], allow: Collection[str] = ()) -> list[Finding]:
    """Those that are not allowed, the gravest first. Findings that differ only in their sources become one."""
    first: dict[tuple[str, str, str], Finding] = {}
    sources: dict[tuple[str, str, str], dict[str, None]] = {}
    for finding in findings:
        if finding.code not in allow:
            key = finding.code, finding.cause, finding.remedy
            first.setdefault(key, finding)
            sources.setdefault(key, {}).update(dict.fromkeys(finding.sources))
    merged = [replace(finding, sources=tuple(sources[key]), rows=()) for key, finding in first.items()]
    return sorted(merged, key=lambda finding: CODES.index(finding.code))


def refuse(findings: Iterable[Finding], allow: Collection[str] = (), dataset: str | None = None) -> None:
    """Raises one error for all of the refusals that are not allowed, if there are any."""
    refusals = [finding for finding in gathered(findings, allow) if finding.is_refusal]
    if not refusals:
        return
    codes = list(dict.fromkeys(finding.code for finding in refusals))
    if len(refusals) == 1:
        text = f"{refusals[0]}\nIf it is meant, pass allow={codes}"
    else:
        lines = "".join(f"\n- {finding} ({finding.code})" for finding in refusals)
        text = f"refused for {len(refusals)} reasons:{lines}\nFor any that is meant, pass its code: allow={codes}"
    error = Refused(text if dataset is None else f"dataset {dataset!r}: {text}")
    error.findings = tuple(refusals)
    raise error
