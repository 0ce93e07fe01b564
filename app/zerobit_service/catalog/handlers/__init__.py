"""Handlers of the contract's operations, one module per subject. No handler module imports another."""
