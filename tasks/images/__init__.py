"""Labelled images: where they come from and how they become arrays."""
