"""Simulated cryo-EM particles, with their ground truth."""
