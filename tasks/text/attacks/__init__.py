"""Attacks on text, one to a file."""
