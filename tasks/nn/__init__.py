"""What every family does with torch: training, gradients, devices and seeds."""
