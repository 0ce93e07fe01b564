"""Exact search of binary codes by Hamming distance."""
