"""The arguments of each command, apart from its implementation so that `--help` is fast."""
