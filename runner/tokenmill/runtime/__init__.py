"""The run loop: rank 0's coordinator hands chunks of rows to replicas, which run and commit them."""
