"""`salvage`: copies what is intact of a damaged store. `rows.py` is where it starts."""
