"""What a black-box campaign decides before anything runs."""
