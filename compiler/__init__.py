"""The front ends, the IR and the passes over it."""
