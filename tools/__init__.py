"""Scripts for maintainers. They write files that are committed."""
