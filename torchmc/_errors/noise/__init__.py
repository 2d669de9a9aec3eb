"""How much the residuals of calibrated scores vary, on rows as they really are."""
