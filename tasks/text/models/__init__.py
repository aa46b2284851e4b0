"""Models of language that are not under attack."""
