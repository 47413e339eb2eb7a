"""What the passes did and left, as data and as text."""
