"""A rank's replica: it runs the rows that it is given on its engine, and commits the results."""
