"""`--shared-cache`: one buffer of fixed capacity serves as both past and present."""
