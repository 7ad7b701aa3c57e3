"""The Python API: a module for each command, which connects the stages, and a few that open what the user names."""
