"""From other frameworks' models to the semantic graph. `loading` chooses the importer."""

from tosaic.importers.imported import Imported, Interface, Refused, Tensorlike

__all__ = ["Imported", "Interface", "Refused", "Tensorlike"]
