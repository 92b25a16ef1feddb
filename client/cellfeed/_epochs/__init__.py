"""Which batches come next: the position, saved states, and what DataLoader workers share."""
