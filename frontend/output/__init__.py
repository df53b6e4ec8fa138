"""From a reply's tokens to its events: text, reasoning, stop strings and tool calls."""
