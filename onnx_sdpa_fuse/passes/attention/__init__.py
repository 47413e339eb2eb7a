"""The attention pass: choose the routes of each block, and emit them behind their guards."""
