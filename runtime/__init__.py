"""Running emitted artifacts; features, backbones and box decoding."""
