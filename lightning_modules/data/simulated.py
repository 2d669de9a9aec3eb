"""A simulated population for the demo."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_modules.data.tabular import TabularDataModule

PEOPLE = 400_000


class Simulated(TabularDataModule):
    """Simulated people, whose outcome depends on traits that the model is not shown.

    The model sees eight measurements. Rural people run a higher risk than those suggest, the old a
    lower one, and for newcomers they say little. Averaged over everyone the errors cancel, so a
    trained model is close overall and far off for these groups. Sex has no effect.

    Most people are kept for calibration: a head's own sampling error shows in an audit unless it
    had well more rows than the audit has.

    Args:
        seed: Draws the population.
        calibration_fraction: 0.88 unless given.
    """

    name = "simulated"

    def __init__(
        self, seed: int = 0, calibration_fraction: float | None = None, **kwargs: Any
    ) -> None:
        # This is torchmc-train's default module, so a default above would pass to any other.
        fraction = 0.88 if calibration_fraction is None else calibration_fraction
        super().__init__(calibration_fraction=fraction, **kwargs)
        self.seed = seed

    def read(self) -> pd.DataFrame:
        random = np.random.RandomState(self.seed)
        measurements = random.normal(size=(PEOPLE, 8))
        people = pd.DataFrame(measurements).add_prefix("x")
        people["sex"] = random.choice(["female", "male"], PEOPLE)
        people["area"] = random.choice(["rural", "urban"], PEOPLE, p=[0.2, 0.8])
        people["age"] = random.randint(18, 80, PEOPLE)
        people["newcomer"] = random.random(PEOPLE) < 0.12
        risk = measurements @ np.linspace(0.9, 0.1, 8) * np.where(people["newcomer"], 0.35, 1)
        risk += 0.9 * (people["area"] == "rural") - 0.8 * (people["age"] > 60) - 0.3
        return people.assign(label=random.logistic(size=PEOPLE) < risk)

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.filter(regex=r"^x\d")
