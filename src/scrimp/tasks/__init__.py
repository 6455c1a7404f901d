"""What a run can learn. Each task turns files into batches, and scores the result."""
