"""The files of a store: chunks, the revision log, commits, recovery and the lock.

It links the rows of each episode, and leaves the meaning of their values to `fields`.
Numba and h5py are imported only where they are used, so that opening a store stays quick.
"""
