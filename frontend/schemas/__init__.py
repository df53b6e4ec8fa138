"""Clients' JSON schemas and regexes: their normal form, and how much of them a grammar can hold."""
