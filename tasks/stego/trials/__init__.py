"""Trials with a known guilty user, and their metrics."""
