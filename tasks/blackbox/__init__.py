"""Black-box attacks on image classifiers, and defenses against them."""
