"""What stands between an attack and the model: the driver, the meter and the judge."""
