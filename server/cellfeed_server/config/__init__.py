"""What users write: settings, manifests and saved tables."""
