"""One module per protocol method: a typed request in, events out."""
