"""Layers that keep a state of fixed size: short convolutions and the gated delta rule."""
