"""Types and utilities that every package may import. This package imports no other package of the project."""
