"""Measures a model on a dataset's test rows, and renders the result as a report."""
