"""The protocol on stdin and stdout. Only this package tells plain replies from tagged ones."""
