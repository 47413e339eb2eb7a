"""Attention, from the nodes around a Softmax to a fused node."""
