"""Words for the model: output cut to size, and what helps it mend a script."""
