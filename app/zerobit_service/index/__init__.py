"""The searchable copy of the items, derived from the database: segments, search kernels and predictions."""
