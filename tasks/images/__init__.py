"""What the families on images share: data, victims and purifiers."""
