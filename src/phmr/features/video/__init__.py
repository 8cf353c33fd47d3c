"""Video probing, decoding and feature extraction."""
