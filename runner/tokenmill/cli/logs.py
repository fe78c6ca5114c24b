"""How commands that run jobs show their diagnostics."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="tokenmill: %(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
