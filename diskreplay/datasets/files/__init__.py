"""Each kind of file as columns, whichever library's layout it holds. `readers` know the layouts."""
