"""Datasets and class tables, and the code that reads, validates and saves them."""
