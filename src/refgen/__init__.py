"""Referring expression generation: say the few words that pick an object out of a photo."""

from refgen.errors import RefgenError

__version__ = "0.1.0"
__all__ = ["RefgenError", "__version__"]
