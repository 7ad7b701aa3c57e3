"""Training, fitting, pruning and ranking heads on cached features."""
