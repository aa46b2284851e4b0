"""Image classifiers to attack: built, trained, loaded and sped up."""
