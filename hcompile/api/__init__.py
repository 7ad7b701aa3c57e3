"""The Python API: a module for each command, named for what it does, and four that they share.

`programs` opens heads, `data` features and labels, `subjects` what is verified, and `examples` what is learned from.
"""
