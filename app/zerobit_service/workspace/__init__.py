"""A workspace: named catalogs that are loaded on demand, and share encoder processes and connections."""
