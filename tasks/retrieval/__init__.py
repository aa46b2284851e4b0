"""Hashing retrieval under targeted attack, and purifiers against it."""
