"""`Trace`, its file format and its pictures. Nothing here knows of models."""
