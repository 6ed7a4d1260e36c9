"""Size limits of a caption file, each far above real use."""

MAX_CAPTION_CHARACTERS = 20_000
MAX_NAME_CHARACTERS = 4_096  # The longest path on Linux.
MAX_ROW_CHARACTERS = 1_000_000
MAX_COLUMNS = 1_000
MAX_PAIRS_PER_ROW = 10_000  # The product of a row's image count and caption count.
MAX_CLASSES = 25_000  # ImageNet has 21,843.
MAX_JSON_DEPTH = 64  # Karpathy's files have a depth of 6.
MAX_FILE_BYTES = 2**31  # For a workbook or a Parquet file, this limits the decompressed size.
MAX_SHEET_ROWS = 2**20  # Excel's limit.
MAX_PARQUET_COLUMN_VALUES = 20_000_000
