"""Tables: CSV, TSV, JSON Lines and Parquet, and their rows as features."""
