# From the root of a checkout: micromamba create -f environment.yml
name: chariot
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint requirements.lock
      - snakemake==9.27.2  # as in pyproject.toml
      - .[app,cluster]
