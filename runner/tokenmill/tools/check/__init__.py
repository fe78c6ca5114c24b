"""`tokenmill check`: what a job would do and cost, found with no GPU and no weights."""
