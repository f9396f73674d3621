"""Runs on Temporal, which schedules, retries and waits. The journal alone says what has happened."""

from toolweave._extras import require_extra

require_extra("temporal", ImportError)
