"""Rewrites of what feeds a block. Each is matched, then decided, then emitted."""
