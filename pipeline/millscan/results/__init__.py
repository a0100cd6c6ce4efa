"""The output directory: Parquet tables, the run manifest, stored setups and the review database."""
