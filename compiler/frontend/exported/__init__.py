"""The general front end: from the calls that torch.export recorded to a float graph."""
