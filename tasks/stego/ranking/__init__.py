"""Ranking real users, each a folder of images, without accusing the innocent."""
