"""Sizes, layouts and case distinctions as algebra. Nothing here walks a graph."""
