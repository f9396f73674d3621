"""Runs on Temporal, which schedules, retries and waits. The journal alone says what has happened."""
