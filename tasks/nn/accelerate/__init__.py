"""Faster ways to compute what a frozen network computes."""
