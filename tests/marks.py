"""Which tests run: those that are slow, and those that need another program."""

import os
import shutil

import pytest


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


def mostly_slow(values, quick=1):
    return [*values[:quick], *(pytest.param(each, marks=pytest.mark.slow) for each in values[quick:])]


def missing(tool):
    """CI installs every tool, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed; see .ci/run and .ci/tools")
