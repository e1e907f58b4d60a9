"""Chunks, the revision log, commits, recovery and the lock; also the links within episodes.

Numba and h5py are imported only where they are used, so that opening a store stays quick.
"""
