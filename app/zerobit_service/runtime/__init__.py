"""Execution support: jobs, cancellation, locks, worker processes and garbage collector control."""
