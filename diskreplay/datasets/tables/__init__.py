"""Parquet, Arrow, CSV and JSON Lines as columns. Everything in here needs pyarrow."""
