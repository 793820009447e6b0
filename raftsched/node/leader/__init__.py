"""What a partition's leader does beyond replicating: firing, leasing, limiting and sweeping."""
