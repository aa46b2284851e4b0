"""Attacks that descend the gradient, on one batched loop."""
