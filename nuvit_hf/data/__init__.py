"""Data sets, splits, augmentation and batching."""
