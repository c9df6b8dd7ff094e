"""One model over several processes. Rank 0 runs the engine, and the others repeat its verbs."""
