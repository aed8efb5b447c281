"""What a call asks for, checked against one model before any work."""
