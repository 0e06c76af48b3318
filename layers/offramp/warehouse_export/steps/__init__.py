"""Workflow steps of a run: plan, export the tables, write the event files, finalize.

The commit rules are in `engine.warehouse.commit`. The steps persist its results in this order: the file counter, the
data files, the manifest, the ledger.
"""
