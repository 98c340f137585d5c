"""The job: its schema, its file format and its error messages."""
