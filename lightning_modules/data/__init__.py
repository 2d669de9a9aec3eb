"""Data modules: the paper's nine datasets, QMNIST, the demo's population and your own files."""

from lightning_modules.data.base import GroupedDataModule
from lightning_modules.data.images import QMNIST, Camelyon17, CelebA
from lightning_modules.data.simulated import Simulated
from lightning_modules.data.tabular import HMDA, MEPS, ACSIncome, BankMarketing, CreditDefault
from lightning_modules.data.texts import AmazonPolarity, CivilComments
from lightning_modules.data.user_files import ImageFolder, Table, TextFile

__all__ = [
    "HMDA",
    "MEPS",
    "QMNIST",
    "ACSIncome",
    "AmazonPolarity",
    "BankMarketing",
    "Camelyon17",
    "CelebA",
    "CivilComments",
    "CreditDefault",
    "GroupedDataModule",
    "ImageFolder",
    "Simulated",
    "Table",
    "TextFile",
]
