# conda env create -f environment.yml && conda activate convformer
name: convformer
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --editable .[dev]  # the libraries are listed once, in pyproject.toml
