"""From frames on the wire to batches."""
