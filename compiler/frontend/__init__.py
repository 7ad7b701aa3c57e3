"""From a checkpoint, a .pt2 file or a module to a float graph."""
