"""Victims that only answer: they take images and give scores or labels, but no gradient."""
