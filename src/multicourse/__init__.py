"""Pretrain text encoders with multi-perspective courses, and fine-tune them.

__init__.pyi lists the public API, which later releases keep working. Submodules are private.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
