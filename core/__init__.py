"""Contracts shared by the engine and the families: specs, steps, keys, seeds and metrics."""
