"""Past campaigns: finding, ranking and comparing their cells."""
