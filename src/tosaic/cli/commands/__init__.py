"""One module for each command, with a `main` that takes the parsed flags and returns a Result."""
