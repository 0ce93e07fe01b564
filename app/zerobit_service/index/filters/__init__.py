"""Evaluation of filters over a segment's metadata."""
