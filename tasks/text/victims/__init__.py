"""Models of Chinese text that a campaign can attack."""
