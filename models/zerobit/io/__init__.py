"""Reads and writes files as tables: file formats, column roles and cell values."""
