"""Steganographic embedders."""
