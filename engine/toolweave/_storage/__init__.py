"""Where sessions and journals are kept. Storage knows lines of bytes, and nothing of what they say."""
