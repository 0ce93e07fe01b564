"""Code shared by read operations: query resolution, search, filter checks, sampling and response formatting."""
