"""`tokenmill bench`: times a workload on the same path as `tokenmill run`, and beside it other tools."""
