"""What containment.py runs, and how it measures the harm to the host."""
