"""Other libraries' dataset files: importing them, and exporting to them."""

from diskreplay.datasets.exporting import export_dataset
from diskreplay.datasets.importing import import_dataset

__all__ = ["export_dataset", "import_dataset"]
