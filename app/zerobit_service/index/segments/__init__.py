"""Immutable segments of items: their columns, construction and files."""
