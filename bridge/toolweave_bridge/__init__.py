"""Tools, the catalog that scripts see, and the pipeline that every call takes."""
