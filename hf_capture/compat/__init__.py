"""Private and version-dependent names of torch, Transformers and Accelerate."""
