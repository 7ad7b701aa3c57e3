"""The head architectures, as torch modules."""
