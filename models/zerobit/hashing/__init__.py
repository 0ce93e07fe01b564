"""Fits a model's `HashCodec`: the binary encoder, its linear decoder and the rerank projection."""
