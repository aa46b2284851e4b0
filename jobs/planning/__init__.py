"""From a campaign file to a plan: reading it, expanding its sweeps and shipping its files."""
