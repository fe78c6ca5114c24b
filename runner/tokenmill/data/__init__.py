"""The way of a row outside the engine: read, plan, prepare and finish."""
