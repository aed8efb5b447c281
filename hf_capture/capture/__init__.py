"""One forward pass: collecting values, applying edits and forming attention weights."""
