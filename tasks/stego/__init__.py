"""Steganographer detection: finding the one guilty user among many."""
