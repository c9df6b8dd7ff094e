"""Images in prompts. Only `choice` and `media` may be imported without the vision extra."""
