"""PostgreSQL access: connections, snapshots, schema introspection and COPY."""
