"""The history of a catalog: listing its events, and reverting one."""
