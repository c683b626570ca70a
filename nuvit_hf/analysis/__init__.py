"""Closed-form steps, as pure functions."""
