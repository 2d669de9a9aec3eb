"""Calibration for ``transformers.Trainer``. It needs the ``text`` extra."""

from torchmc.extras import require

require("transformers", "text")

from torchmc._integrations.hugging_face import HEAD_FILE, CalibrationCallback, load  # noqa: E402

__all__ = ["HEAD_FILE", "CalibrationCallback", "load"]
