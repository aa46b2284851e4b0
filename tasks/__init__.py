"""The science, as stateless steps."""
