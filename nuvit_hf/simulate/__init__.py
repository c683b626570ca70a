"""Simulated data. Nothing here imports the models, so that it can serve as their oracle."""
