"""`CaptureModel` and the mixins, with their overrides of Transformers methods."""
