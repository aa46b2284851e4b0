"""Targeted attacks on hashing retrieval."""
