"""The catalog's operations: one definition of each operation's options, validation, route and response."""
