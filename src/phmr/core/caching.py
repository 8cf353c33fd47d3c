"""In-memory caching of loaded objects."""

import functools
from collections.abc import Callable
from typing import Any


def cache_recent[Loader: Callable[..., Any]](max_size: int) -> Callable[[Loader], Loader]:
    """Return `lru_cache(max_size)`, typed so that the decorated function keeps its signature."""
    cache: Any = functools.lru_cache(maxsize=max_size)
    return cache
