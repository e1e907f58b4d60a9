"""Chunks, commits, recovery and the lock. This part knows bytes, not RL.

Numba and h5py are imported only where they are used, so that opening a store stays quick.
"""
