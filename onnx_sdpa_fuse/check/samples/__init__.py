"""Inputs that a model accepts."""
