# The environment of `make install`, for conda users: conda provides Python, and pip the project and its libraries.
name: itm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[dev]
      - ./tools/detectron2
