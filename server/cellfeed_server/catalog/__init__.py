"""What is known of each source: frozen records, their identity, and how they are opened."""
