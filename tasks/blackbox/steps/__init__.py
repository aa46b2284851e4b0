"""The steps of a black-box campaign."""
