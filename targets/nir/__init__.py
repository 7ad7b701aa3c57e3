"""--target nir: head.nir, read by the nir package and run by NIRTorch."""
