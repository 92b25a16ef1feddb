"""What a column's name says of its labels."""

import re

# The name ends with the word or its id, so `donor_age` and `sample_type` are not origins.
_ORIGIN = re.compile(
    r"(donor|patient|subject|individual|participant|animal|mouse|sample|specimen|orig.ident)s?"
    r"[ ._-]*(ids?|uuid|name|number)?$",
    re.IGNORECASE,
)
_CELL_TYPE = re.compile(r"cell[ ._-]*(type|state|class|ontology)|cluster|leiden|louvain|annotation", re.IGNORECASE)


def is_origin(column: str) -> bool:
    """Whether it says whom or what sample a cell came from. Such a label belongs on one side of a split."""
    return bool(_ORIGIN.search(column))


def is_cell_type(column: str) -> bool:
    """Such a label belongs on both sides."""
    return bool(_CELL_TYPE.search(column))
