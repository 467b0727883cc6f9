"""Import checks for the benchmarks, most of which are too slow to run in the test suite."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULE_NAMES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_benchmark_module_is_importable(module_name):
    importlib.import_module(module_name)
