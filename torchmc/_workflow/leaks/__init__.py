"""Recognise the rows that a model was trained on, so that no head is fitted to them."""
