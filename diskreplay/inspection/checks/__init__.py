"""`check`: one file for each family of faults. `faults.py` runs them all."""
