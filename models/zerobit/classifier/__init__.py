"""The classifier of a collection, which learns from descriptions, labels and unlabelled items, and its analyses."""
