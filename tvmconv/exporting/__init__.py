"""From a network or layers to a C library that needs no TVM."""

from tvmconv.exporting.library import ExportResult, export

__all__ = ["ExportResult", "export"]
