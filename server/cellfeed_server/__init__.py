"""The cellfeed server. Its interface is the `cellfeed` command and the protocol, not these modules."""
