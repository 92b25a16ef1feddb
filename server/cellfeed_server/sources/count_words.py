"""The words by which pipelines tell several counts of the same cells apart, and which of them is the usual count."""

import re

# For each rank, the best first: the words that mean this anywhere in a path, and those that could as well name a
# sample, and so count only among matrices that share their tables. The first rank says nothing against a matrix.
_RANKED = (
    (
        r"matrix|matrices(_h5)?|counts?|umis?|(gene|feature)s?(_bc)?|cells_x_genes|dge|mex|rsec|sensitivity_\d"
        r"|raw|unfiltered|filter(ed)?",
        r"total|rna",
    ),
    (r"genefull|umidedup_1mm(_[a-z]+)*|dbec|cellranger", r"1mm(_[a-z]+)*"),
    (r"ex50pas|exonoverintron|umidedup_exact", r"exact"),
    (r"spliced|exon(s|ic)?", r"mature"),
    (r"velocyto", ""),
    (
        r"unspliced|ambiguous|intron(s|ic)?|reads?|probe(_bc)?|sj|transcript3p|uniqueandmult_[a-z]+|umidedup_nodedup"
        r"|normali[sz]ed|lognorm|log1p|[ct]pm",
        r"nascent|cell|nucleus|norm|log|log2|scaled|nodedup",
    ),
)
NEVER_X = len(_RANKED) - 1  # A matrix of this rank does not stand for the cells by itself.
_SEPARATORS = re.compile(r"[/._\- ]+")


def words_of(text: str) -> list[str]:
    return list(filter(None, _SEPARATORS.split(text.lower())))


class CountWords:
    def __init__(self, ranked: list[str]) -> None:
        groups = "|".join(f"(?P<rank{rank}>{words})" for rank, words in enumerate(ranked))
        self._pattern = re.compile(f"(?<![^_])(?:{groups})(?![^_])")

    def others(self, text: str) -> tuple[str, ...]:
        """The words that say which cells are counted, and not how."""
        return tuple(words_of(self._pattern.sub("", "_".join(words_of(text)))))

    def ranks(self, text: str) -> list[int]:
        """The worst first, so the least list is that of the best matrix."""
        found = (str(match.lastgroup) for match in self._pattern.finditer("_".join(words_of(text))))
        return sorted(filter(None, (int(name.removeprefix("rank")) for name in found)), reverse=True)


IN_PATHS = CountWords([anywhere for anywhere, _ in _RANKED])
OF_LAYERS = CountWords(["|".join(filter(None, words)) for words in _RANKED])
