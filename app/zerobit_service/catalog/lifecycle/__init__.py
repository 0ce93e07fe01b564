"""Model swaps: replacing a catalog's model while it serves requests."""
