"""Number formats and how they are packed."""
