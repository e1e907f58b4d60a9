"""Exact statistics of a field, in bounded memory."""
