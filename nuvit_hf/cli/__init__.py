"""Argument parsing only. Each command imports its workflow when it runs."""
