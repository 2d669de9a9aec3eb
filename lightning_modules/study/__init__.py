"""The paper's study, on its datasets or on yours."""

from lightning_modules.study.cells import BaseModel
from lightning_modules.study.command import main
from lightning_modules.study.runner import Study

__all__ = ["BaseModel", "Study", "main"]
