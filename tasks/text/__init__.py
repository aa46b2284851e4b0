"""Attacks on Chinese text models."""
