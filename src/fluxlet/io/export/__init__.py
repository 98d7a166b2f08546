"""Programs that run without Fluxlet."""

from fluxlet.io.export.stablehlo import export

__all__ = ["export"]
