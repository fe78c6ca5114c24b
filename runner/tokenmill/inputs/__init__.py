"""The files that a job reads, as one numbered sequence of rows."""
