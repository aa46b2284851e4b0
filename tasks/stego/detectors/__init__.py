"""Steganographer detectors."""
