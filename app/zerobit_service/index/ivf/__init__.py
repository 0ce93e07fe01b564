"""Search of quantized embeddings by cosine, through an inverted file (IVF)."""
