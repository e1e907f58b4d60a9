"""An open store: adding and revising rows, checkpoints, and snapshots to copy rows from."""
