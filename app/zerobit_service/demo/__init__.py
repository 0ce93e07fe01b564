"""The demo: a synthetic image collection, a model trained on some of its classes, and example requests."""
