"""The networks, and how their weights are read, sharded and quantised."""
