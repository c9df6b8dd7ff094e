"""From messages to token ids, without MLX. docs/prompts.md describes the behaviour."""
