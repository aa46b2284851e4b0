"""What attacks on images and on text share: the budget, the driver, the judge and the outcomes."""
