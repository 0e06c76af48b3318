"""Use cases and workflow steps of the warehouse export."""
