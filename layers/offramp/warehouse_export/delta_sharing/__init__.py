"""The Delta Sharing protocol, for the tables of the hosted copy."""
