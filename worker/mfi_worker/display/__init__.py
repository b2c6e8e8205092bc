"""Terminal and CSV output. User data is never interpreted as markup, escapes or formulas."""
