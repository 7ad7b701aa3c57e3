"""Rewrites and analyses of a graph. Each is a function that leaves its argument as it was."""
