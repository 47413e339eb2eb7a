"""One file or folder for each rewrite. `base.py` says what a pass is."""
