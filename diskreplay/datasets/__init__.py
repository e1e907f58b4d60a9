"""Other libraries' dataset files: importing them, and exporting to them.

An import (`importing`) goes through these modules:

1. `finding` lists the files of the source.
2. `files` and `tables` open each as *columns*: arrays that are read only when asked.
3. `reading` chooses one of the `readers`, which knows the library's layout and gives *segments*:
   runs of steps, with their columns under the store's field names, and their episodes' last rows.
   Where anyone's script may have saved them, the `rules` find what the layout does not say.
4. `planning` goes over all the segments, to decide the fields and the `episodes`' labels and ends.
5. `storing` goes over them again, and appends them in *slabs*: a few megabytes of rows at a time.
   Short episodes come from a `cache` instead.

An export (`exporting`) hands slabs of the store to one of the `writers`.
"""

from diskreplay.datasets.exporting import export_dataset
from diskreplay.datasets.importing import import_dataset

__all__ = ["export_dataset", "import_dataset"]
