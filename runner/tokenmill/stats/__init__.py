"""What a job did and what it cost: recorded by each replica, summed over the parts, and shown."""
