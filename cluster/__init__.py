"""Where steps run: Ray tasks, model hosts and the local cluster."""
