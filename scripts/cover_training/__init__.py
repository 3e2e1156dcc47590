"""Training and evaluation of the networks that `cover` uses by default."""
