"""The index sharded over Ray actors."""
