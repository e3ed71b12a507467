"""From other frameworks' models to the semantic graph."""
