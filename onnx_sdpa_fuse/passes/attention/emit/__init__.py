"""From a plan to nodes, and the clean-up after them."""
