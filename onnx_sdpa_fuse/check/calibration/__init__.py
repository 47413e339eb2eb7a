"""Ranges of values, and runs in true 16-bit arithmetic."""
