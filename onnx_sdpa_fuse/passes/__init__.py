"""One file or folder for each rewrite. No pass imports from another."""
