"""All the text that a model reads: the descriptions of its tools, and the results of its runs."""
