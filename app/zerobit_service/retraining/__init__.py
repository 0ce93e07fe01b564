"""Trains a catalog's next model from its labels and the previous training data."""
