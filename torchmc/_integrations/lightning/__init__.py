"""Group calibration metrics, a fitted head and an audit for any LightningModule."""

from torchmc._integrations.lightning.calibration import CalibrationCallback

__all__ = ["CalibrationCallback"]
