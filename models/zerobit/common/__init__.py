"""Utilities shared by all packages: array validation, linear algebra, metrics, name matching and file output."""
