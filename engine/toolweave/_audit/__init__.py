"""The record of a whole location: what each run did and who decided, with secrets masked, in an index for searching."""
