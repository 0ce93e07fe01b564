"""The text encoder, and the directory layout of its sentence-transformers backbones."""
