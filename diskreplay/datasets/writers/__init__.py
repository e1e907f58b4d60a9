"""One writer for each format. It takes an `Export`, and the path of a file or folder to make."""
