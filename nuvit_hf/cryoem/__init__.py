"""Cryo-EM particles to maps."""
