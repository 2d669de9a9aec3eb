"""Group calibration metrics, a fitted head and an audit for any LightningModule."""

from torchmc.callback.calibration import CalibrationCallback

__all__ = ["CalibrationCallback"]
