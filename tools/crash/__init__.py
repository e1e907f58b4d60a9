"""The crash rig: real kills and simulated power losses, checked against a model."""
