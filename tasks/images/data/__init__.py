"""Labelled images, in the forms in which people keep them."""
