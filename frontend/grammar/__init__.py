"""Constraints compiled to llguidance's grammars, and the check of a finished reply."""
