"""`python -m diskreplay`."""

from diskreplay.cli import main

main()
