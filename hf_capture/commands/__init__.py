"""What each command of `hf-capture` does. Results go to stdout, and progress to stderr."""

from .doctor import doctor
from .generate import generate
from .harvest import harvest
from .listing import points, show

COMMANDS = {"doctor": doctor, "generate": generate, "harvest": harvest, "points": points, "show": show}
