"""The problems that are timed, in a file for each op."""
