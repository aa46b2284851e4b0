"""One defense per module."""
