"""Frames, depth maps and graphs as pictures, for the report, notebooks and the viewer."""
