"""Results, traces and the files that commands save."""
