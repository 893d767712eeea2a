"""The `narrow` and `narrow-opt` commands."""
