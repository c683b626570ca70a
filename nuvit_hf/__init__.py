"""NUViT: a vision transformer for data that lives in Fourier space."""
