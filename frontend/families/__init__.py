"""One module for each model family. The registry finds every `ReasoningParser`, `ToolFormat` and
`ServingExtension` at the top level of a module here, so a new family needs no entry anywhere else.
"""
