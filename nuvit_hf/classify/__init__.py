"""Labelled data of any kind to a trained classifier."""
