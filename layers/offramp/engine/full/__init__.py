"""The full export: ZIP parts and their manifest."""
