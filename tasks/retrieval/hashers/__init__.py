"""Hash models."""
