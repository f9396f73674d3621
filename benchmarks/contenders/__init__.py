"""The engines that speed.py compares. Each module has `start()`, an async context manager of a `Contender`."""
