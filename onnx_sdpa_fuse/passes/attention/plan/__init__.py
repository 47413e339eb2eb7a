"""The choice of routes for a block. docs/targets.md has the measurements behind it."""
