"""Audits: drawing them, scoring them with the current classifier, and comparing traffic with them."""
