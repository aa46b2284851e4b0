"""Users' Python files: learning what they depend on, and running each apart from the others, from a stored copy."""
