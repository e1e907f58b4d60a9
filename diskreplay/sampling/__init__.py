"""From a view to a batch: which rows are its items, how they are drawn, and how they are read."""
