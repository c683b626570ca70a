"""Heterogeneous reconstruction: latents, and the maps of their states."""
