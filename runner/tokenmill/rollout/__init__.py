"""A function of the user's that runs for each row, in a worker process, and calls the model as it likes."""
