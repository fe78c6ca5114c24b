"""Guesses at the next tokens, for a step to verify. Whatever is guessed, the answers stay the same."""
