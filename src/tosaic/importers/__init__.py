"""From other frameworks' models to the semantic graph."""

from tosaic.importers.imported import Imported, Interface, Tensorlike

__all__ = ["Imported", "Interface", "Tensorlike"]
