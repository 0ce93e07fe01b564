"""The image encoder, its backbones, and image decoding."""
