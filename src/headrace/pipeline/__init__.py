"""Pipelines: a queue's messages decoded, checked, transformed and written to tables, exactly once.

pipeline = Pipeline(name="orders", source=Source(queue="orders"), sinks=[Sink(parquet="out")])
pipeline.run(until_empty=True)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.pipeline.api import Pipeline
    from headrace.pipeline.spec import Dedupe, Sink, Source
    from headrace.pipeline.summary import Summary

__all__ = ["Dedupe", "Pipeline", "Sink", "Source", "Summary"]


def __getattr__(name: str) -> Any:
    # Lazily, because executors import this package for its decoding and lack what the rest needs.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Pipeline": "api", "Summary": "summary"}.get(name, "spec")
    return getattr(import_module(f"{__name__}.{module}"), name)
