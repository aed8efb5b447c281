"""The first import of torch's compiler, which creates its cache folder as a side effect."""

import traceback


def import_compiler() -> None:
    """Import Dynamo before Transformers does, so that an unusable cache folder gets a remedy."""
    try:
        import torch._dynamo  # noqa: F401
    except OSError as error:
        if any(frame.name == "cache_dir" for frame in traceback.extract_tb(error.__traceback__)):
            raise OSError(
                f"torch cannot create its compile cache folder ({error}). "
                "Set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to."
            ) from error
        raise
