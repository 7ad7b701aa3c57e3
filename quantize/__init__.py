"""From a float graph to a threshold graph: calibration, rounding by Brevitas, and fixed-point lowering."""
