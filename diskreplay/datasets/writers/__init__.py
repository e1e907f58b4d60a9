"""One writer for each format that a store can be exported to."""
