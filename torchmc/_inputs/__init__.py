"""Arguments, converted and checked."""
