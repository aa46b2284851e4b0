"""Defenses of text models."""
