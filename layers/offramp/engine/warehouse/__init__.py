"""The warehouse export: event files, the ledger and the commit protocol."""
