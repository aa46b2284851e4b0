"""Searching a campaign's settings with Ray Tune."""
