"""The files of a store: chunks, the revision log, commits, recovery and the lock.

It links the rows of each episode, and leaves the meaning of their values to `fields`.
Start with `writer.py` and `reader.py`. docs/format.md specifies the bytes.
"""
