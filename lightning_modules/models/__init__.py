"""The paper's networks, behind one classifier module."""

from lightning_modules.models.classifier import Classifier

__all__ = ["Classifier"]
