"""What can be proven about a model's values: shapes, constants and the meaning of masks."""
