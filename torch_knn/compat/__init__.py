"""Drop-in replacements for other libraries' searches, with their signatures and conventions.

They may synchronise with the host, so new code is quicker with torch_knn's own functions.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torch_knn.compat import pytorch3d, torch_cluster

if TYPE_CHECKING:
    from torch_knn.compat import scanpy, sklearn
else:
    # Importing scikit-learn takes a second.
    def __getattr__(name: str) -> ModuleType:
        if name not in ("scanpy", "sklearn"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


__all__ = ["pytorch3d", "scanpy", "sklearn", "torch_cluster"]
