site_name: kps
site_dir: build/site
use_directory_urls: false # So that the pages also open as files.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
markdown_extensions:
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Contents: index.md
  - Start:
      - tutorial.md
      - converting.md
      - one-line.md
      - sharding.md
      - notebooks.md
      - migration.md
  - Train:
      - data.md
      - losses.md
      - optimizers.md
      - collectives.md
      - predicting.md
      - saving.md
      - tuning.md
      - fine-tuning.md
      - large-models.md
      - tables.md
      - movielens.md
      - backends.md
  - PyTorch and JAX:
      - pytorch.md
      - torch-backend.md
      - loop.md
      - torch-optimizer.md
      - jax.md
  - Run:
      - deploy.md
      - launchers.md
      - gpu.md
      - rdma.md
      - slow-links.md
      - reliability.md
      - watching.md
      - security.md
      - troubleshooting.md
  - Look up:
      - reference.md
      - settings.md
      - training.md
      - formats.md
      - performance.md
      - figures-training.md
      - figures-pytorch.md
      - figures-large-models.md
      - figures-tables.md
      - figures-slow-links.md
      - figures-reliability.md
      - figures-rdma.md
  - Change kps:
      - architecture.md
      - development.md
