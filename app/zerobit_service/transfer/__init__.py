"""Import and export of items, and backup and restore of whole catalogs."""
