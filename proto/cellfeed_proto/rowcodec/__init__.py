"""Packed rows: the one form that a sparse row has in RAM, on disk and on the wire.

A row is a self-contained run of bytes, laid out in docs/protocol.md, that holds ascending distinct columns and no
zeros. `forms` reads its header; `encoder` writes it; `decoder` unpacks it, with `scaling` on the way; `sums` totals it.
All hand-written vector code is in `lanes` and `lines`.
"""
