"""The release, for the package's metadata, the command and the report."""

__version__ = "0.4.0"
