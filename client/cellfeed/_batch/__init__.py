"""From received rows to batches: decode, preprocess, layout."""
