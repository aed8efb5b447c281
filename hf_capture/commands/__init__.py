"""What each command of `hf-capture` does. Results go to stdout, and progress to stderr."""

from .doctor import doctor
from .generate import generate
from .listing import points, show

COMMANDS = {"doctor": doctor, "generate": generate, "points": points, "show": show}
