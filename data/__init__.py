"""Images, labels, backbones and their features."""
