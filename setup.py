"""Entry point for tools that expect a setup.py; the project is described in pyproject.toml."""

from setuptools import setup

setup()
