"""Scores, as `evaluate.Metric` subclasses and plain functions."""
