"""A detection head as a Lava network. See README.md; importing this package alone does not import Lava."""
