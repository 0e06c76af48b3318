"""The isolation analysis: a proof that the catalog's SQL reads only rows that the exported account may read.

`translator` turns SQL, with the views and functions behind it, into a `formula`; `prover` derives each table's
ownership from that formula; `entries` states what must be proved for each key of the catalog. The same analysis runs
without a schema when a catalog is loaded. It then assumes that every column is unique, and so refuses less.
"""
