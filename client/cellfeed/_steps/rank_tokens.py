"""Geneformer's rank-value encoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from cellfeed import _checks as check
from cellfeed._options import ADDED, Padding, token_id, vocabulary
from cellfeed_proto.errors import Error, short


@dataclass(frozen=True)
class RankTokens:
    """Replaces X with `gene_ids` and `mask`: each cell's genes by falling count over median, ties to the lower id.

    Version 1 keeps 2,048 tokens. Version 2 keeps 4,096, counting `<cls>` and `<eos>`, and is the default if `vocab` has
    both; it also looks genes up in upper case. Genes that `aliases` gives one name are summed. `padding` is as in
    GeneTokens.
    """

    vocab: Mapping[str, int] | Sequence[str] = field(repr=False)
    medians: Mapping[str, float] = field(repr=False)
    _: KW_ONLY
    version: Literal[1, 2] | None = None
    max_length: int | None = None
    unknown: Literal["error", "drop"] = "drop"
    aliases: Mapping[str, str] | None = field(default=None, repr=False)
    padding: Padding = field(default="longest", metadata=ADDED)

    def __post_init__(self) -> None:
        vocab = vocabulary(self.vocab)
        if not hasattr(self.medians, "items") or not (self.aliases is None or hasattr(self.aliases, "items")):
            raise Error(f"medians and aliases are mappings from a gene's name, and medians is {short(self.medians)}")
        check.choice("unknown", self.unknown, ("error", "drop"))
        check.choice("padding", self.padding, get_args(Padding))
        usual = 2 if "<cls>" in vocab and "<eos>" in vocab else 1
        version = usual if self.version is None else check.whole("version", self.version, 1, 2)
        for token in ("<cls>", "<eos>") if version == 2 else ():
            token_id("version 2", token, vocab)
        length = (
            2048 * version if self.max_length is None else check.whole("max_length", self.max_length, 2 * version - 1)
        )
        medians = {gene: float(median) for gene, median in self.medians.items() if math.isfinite(median)}
        aliases = None if self.aliases is None else dict(self.aliases.items())
        check.settle(self, vocab=vocab, medians=medians, version=version, max_length=length, aliases=aliases)
