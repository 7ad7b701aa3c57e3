"""Head architectures, and training, fitting and pruning them on cached features."""
