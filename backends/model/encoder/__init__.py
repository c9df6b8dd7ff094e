"""Models that read whole texts and give a vector or a score for each: embedders and rerankers."""
