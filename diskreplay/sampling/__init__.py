"""Which rows are a view's items, and how they are drawn."""
