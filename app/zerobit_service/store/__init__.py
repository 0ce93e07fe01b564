"""A catalog's database, and the only package with SQL.

`CatalogReader` and `CatalogWriter` hold the queries, a `Database` provides connections and transactions, and
`migrations` defines and documents the schema.
"""
