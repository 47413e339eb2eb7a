"""What every pass is built from: analyses, proposals and their commit, and small rules."""
