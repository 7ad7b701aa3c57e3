"""Rounding to few bits, by what each weight does to the objective."""
