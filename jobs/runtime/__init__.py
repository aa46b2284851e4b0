"""Running plans: the supervisor, its workers, and the ways in which a client reaches them."""
