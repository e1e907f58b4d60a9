"""From ids to a batch: offsets, the program that they compile to, and the kernel that runs it."""
