"""Packed rows: the one form that a sparse row has in RAM, on disk and on the wire.

A row is a self-contained run of bytes, laid out in docs/protocol.md, that holds ascending distinct columns and no
zeros. `forms` reads its header and totals it; `encoder` writes it; `decoder` unpacks it, and scales it on the way.
All hand-written vector code is in `lanes`.
"""
