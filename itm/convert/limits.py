"""Size limits of imported files, each far above real use."""

MAX_VALUES_PER_IMAGE = 2**22  # 100 regions of 2,048 values are 5 % of this.
MAX_IMAGE_SIDE = 2**20  # In pixels.
MAX_TSV_ROW_BYTES = 2**25
MAX_ARRAY_BYTES = 2**25  # The decompressed size of an .npz array, or of one read from an HDF5 dataset.
MAX_HDF5_CHUNK_BYTES = 2**28  # HDF5 decompresses a full chunk to read any part of it.
MAX_PICKLE_BYTES = 2**27  # COCO's pickled image sizes take a few megabytes.
MAX_TEXT_BYTES = 2**28  # COCO's captions take 30 MB.
MAX_LINE_CHARACTERS = 20_000
MAX_NAME_CHARACTERS = 4_096
