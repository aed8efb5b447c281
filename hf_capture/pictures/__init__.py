"""Pictures of plain tensors and strings. Nothing here knows of a trace or a model."""
