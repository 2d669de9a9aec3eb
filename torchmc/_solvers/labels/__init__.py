"""The mathematics of ``PerLabel(GroupSplines())``: all labels as one batch, under one prior."""
