"""The stats as people read them: the status, the closing summary and report.html."""
