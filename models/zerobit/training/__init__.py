"""Trains a `Model` on a `Dataset`, and refits a trained model's hash."""

from zerobit.training.pipeline import refit_hash, train

__all__ = ["refit_hash", "train"]
