"""The paper's models and data, and the training and study commands."""
