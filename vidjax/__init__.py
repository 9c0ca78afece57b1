"""Learn from video with JAX. Names are imported on first use, so `import vidjax` is fast."""

import logging

import lazy_loader

__version__ = "0.1.0"

_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Imports a name listed in `__init__.pyi`, and leaves the root logger unchanged.

    When Orbax is imported, absl adds a handler to a root logger that has none, which would
    disable `logging.basicConfig`.
    """
    placeholder_handler = logging.NullHandler()
    logging.root.addHandler(placeholder_handler)
    try:
        return _import_attribute(name)
    finally:
        logging.root.removeHandler(placeholder_handler)
