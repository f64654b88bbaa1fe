"""Generated attention."""
