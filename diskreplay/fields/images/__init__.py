"""JPEG and video, each imported only by a field that needs its library."""
