"""A test that lacks its oracle skips on a developer's machine, and fails in CI, where every oracle is installed."""

import importlib
import os

import pytest

VARIABLE = "MXTILE_REQUIRE_ORACLES"


def lacking(reason):
    (pytest.fail if os.environ.get(VARIABLE) else pytest.skip)(reason)


def module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        lacking(f"{name} is not installed")
