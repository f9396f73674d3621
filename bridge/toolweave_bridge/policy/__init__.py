"""What scripts may do, and the verdict on each call."""
