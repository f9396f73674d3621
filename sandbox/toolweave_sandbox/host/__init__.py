"""The side of the sandbox that runs in the host: the pool, and one script on one worker."""
