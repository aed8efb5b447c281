"""What has to happen once, before anything else imports Transformers."""

import traceback
from functools import cache

from .versions import require_private_names, warn_outside_range


@cache
def prepare() -> None:
    _import_compiler()
    require_private_names()
    warn_outside_range()


def _import_compiler() -> None:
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
