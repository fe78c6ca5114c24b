"""The stand-in's machinery."""
