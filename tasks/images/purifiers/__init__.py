"""Purifiers. They are defenses of both the retrieval and the black-box family."""
