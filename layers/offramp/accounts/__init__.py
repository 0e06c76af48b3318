"""Actors, account status, export keys, portal sessions, the audit trail and mail."""
