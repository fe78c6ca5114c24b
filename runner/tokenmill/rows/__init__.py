"""The way of a row outside the engine: plan, prepare and finish."""
