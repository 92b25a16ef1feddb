"""What client and server share: the protocol, the row and frame codecs, and keyed randomness. Not a public API."""
