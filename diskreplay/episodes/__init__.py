"""The episode index: which episode a row is in, at which step, and which row is k steps on."""
