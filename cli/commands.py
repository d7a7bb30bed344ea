"""What the program runs for `ask` and `eval`, where pip did not install it."""

from kvskim._command import main

main()
