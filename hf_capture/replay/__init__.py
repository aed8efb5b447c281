"""Recording a step once, and running it again without its Python."""
