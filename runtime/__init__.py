"""Loading a compiled folder, running it, and decoding its outputs into boxes."""
