"""Use cases and workflow steps of the full export."""
