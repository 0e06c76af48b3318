"""The catalog's model and validation rules. No database access."""
