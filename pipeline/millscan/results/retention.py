"""Deletion of expired results by whole days: images first, then rows, and verdicts last.

The cutoff dates are recorded in the manifest before anything is deleted. Readers can then explain
why data is missing, and the next run completes a deletion that a crash interrupted.
"""

from collections.abc import Iterator
from datetime import date, datetime, timedelta, tzinfo
from typing import Any

import pyarrow.parquet as pq

from millscan.config.site import RetentionSettings
from millscan.core.errors import translate_write_errors
from millscan.results.partitions import EMPTY_PART_FILE, UNDATED_PARTITION
from millscan.results.run_manifest import parse_manifest_time_zone
from millscan.results.schema import TABLE_SCHEMAS, migrate_rows
from millscan.results.store import ResultStore

# When a tier expires, so do the tiers after it.
_RETENTION_TIERS = ("verdicts", "rows", "pictures")


def to_local_date(time_us: float | None, time_zone: tzinfo | None) -> str:
    """Return the ISO date of a Unix time at the plant.

    Args:
        time_us: Microseconds since the epoch, clamped to a representable range. None means now.
        time_zone: The plant's time zone. None means this machine's.
    """
    if time_us is None:
        return datetime.now(time_zone).date().isoformat()
    return datetime.fromtimestamp(min(max(time_us / 1e6, 0), 2e11), time_zone).date().isoformat()


def is_day_expired(manifest: dict[str, Any], tier: str, day: str) -> bool:
    """Return whether a day is before a recorded retention cutoff, even if not yet deleted.

    Args:
        manifest: The run manifest, whose `kept_from` holds the cutoffs.
        tier: `pictures`, `rows` or `verdicts`.
        day: A partition key. The undated partition counts as the day of the format upgrade.
    """
    if day == UNDATED_PARTITION:
        day = to_local_date(manifest.get("upgraded_us"), parse_manifest_time_zone(manifest))
    return day < manifest.get("kept_from", {}).get(tier, "")


def record_retention_cutoffs(store: ResultStore, retention: RetentionSettings, today: str) -> None:
    """Record in the manifest the first day to keep of each tier. A cutoff never moves back.

    Args:
        store: The store whose manifest is updated.
        retention: The number of days to keep each tier.
        today: The plant's current ISO date.
    """
    kept_from, cutoff = dict(store.manifest.get("kept_from", {})), ""
    for tier in _RETENTION_TIERS:
        if day_count := getattr(retention, f"{tier}_days"):
            cutoff = max(cutoff, (date.fromisoformat(today) - timedelta(day_count)).isoformat())
        if cutoff := max(cutoff, kept_from.get(tier, "")):
            kept_from[tier] = cutoff
    if kept_from != store.manifest.get("kept_from", {}):
        store.update_manifest(kept_from=kept_from)


def delete_expired_days(store: ResultStore) -> Iterator[str]:
    """Delete the data in `store` that is older than the recorded cutoffs, oldest first.

    Yields:
        Each day after its deletion, so that the caller can interleave this with inspection.
    """
    manifest = store.manifest
    kept_from = manifest.get("kept_from", {})
    if manifest.get("dropped_to", {}) == kept_from:
        return
    previous_manifest = manifest | {"kept_from": manifest.get("dropped_to", {})}
    for day in sorted({day for days in store.part_files.values() for day in days}):
        tier = next(
            (tier for tier in _RETENTION_TIERS if is_day_expired(manifest, tier, day)), None
        )
        if tier and not is_day_expired(previous_manifest, tier, day):
            with translate_write_errors(store.output_directory):
                for table_name in TABLE_SCHEMAS:  # `pieces` is last
                    if tier == "pictures":
                        _delete_thumbnails(store, table_name, day)
                    elif tier == "verdicts" or table_name != "pieces":
                        store.drop_partition(table_name, day)
            yield day
    time_zone = parse_manifest_time_zone(manifest)
    for image_path in (store.output_directory / "drawn").glob("*/*/*.jpg"):
        if to_local_date(image_path.stat().st_mtime * 1e6, time_zone) < kept_from["pictures"]:
            image_path.unlink()
    store.update_manifest(dropped_to=kept_from)


def _delete_thumbnails(store: ResultStore, table_name: str, day: str) -> None:
    """Rewrite a day's part files with a null `picture` column, if the table has that column."""
    kept_columns = [column for column in TABLE_SCHEMAS[table_name].names if column != "picture"]
    for file_name in (
        store.part_files[table_name].get(day, ())
        if len(kept_columns) < len(TABLE_SCHEMAS[table_name])
        else ()
    ):
        if file_name != EMPTY_PART_FILE:
            rows = pq.ParquetFile(store.output_directory / table_name / file_name).read(
                kept_columns
            )
            store.replace_part_file(
                table_name, file_name, migrate_rows(rows, table_name, store.manifest["run"])
            )
