"""What a format leaves unsaid, found by names and values: which rows are steps, and the ends."""
