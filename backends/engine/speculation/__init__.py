"""Guesses at the next tokens, which a step then checks together."""
