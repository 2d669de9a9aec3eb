"""The paper's study, on its datasets or on yours."""

from lightning_modules.study.base_models import BaseModel
from lightning_modules.study.command import main
from lightning_modules.study.study import Study

__all__ = ["BaseModel", "Study", "main"]
