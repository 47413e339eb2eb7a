"""Mixtures of experts as one node."""
