"""What a capturing model keeps that a copy or a pickle of it must not."""

import threading
from typing import Any

from ..capture.install import install, installed_for
from ..compat.modules import is_compiled_in_place
from ..generation.decoder import Decoder

STATE = "_capture_state"


class ModelState:
    def __init__(self) -> None:
        self.decoder = Decoder()
        # How many submodules the user has compiled.
        self.compiled_modules = 0
        self._installed_for: object = None
        self._lock = threading.Lock()

    def keep_installed(self, model: Any) -> None:
        """Follow changes to the model's modules, or a new layer would be missing from the results."""
        self.compiled_modules = sum(map(is_compiled_in_place, model.modules()))
        with self._lock:
            if self._installed_for != installed_for(model):
                install(model)
                self._installed_for = installed_for(model)


def state_of(model: Any) -> ModelState:
    return vars(model).get(STATE) or vars(model).setdefault(STATE, ModelState())
