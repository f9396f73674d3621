"""All that differs between operating systems. No other package asks which one it runs on.

Each module here means the same everywhere. Where the two ways are long, they are in `posix` and `windows`.
"""
