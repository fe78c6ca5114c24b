"""What a job did and what it cost: recorded by each replica, and summed over the parts."""
