"""Clients' schemas, regexes and grammars: what a grammar can hold of them, and the check of the rest."""
