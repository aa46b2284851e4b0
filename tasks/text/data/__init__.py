"""Labelled texts, from files."""
