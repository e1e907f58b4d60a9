"""One writer for each format. It takes an `Export`, and the path of a file or folder to make."""

from diskreplay.datasets.writers import flat, lerobot, minari, parquet, zarr

WRITERS = {
    "d4rl": flat.write_d4rl,
    "lerobot": lerobot.write_lerobot,
    "minari": minari.write_minari,
    "npz": flat.write_npz,
    "parquet": parquet.write_parquet,
    "zarr": zarr.write_zarr,
}
