"""A catalog's classes: the registry, and how classes are registered, deleted and shown in responses."""
