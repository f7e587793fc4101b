site_name: fl-lightning
site_description: A federated-learning simulator for ordinal and class-imbalanced image classification
strict: true

# The built manual opens from disk, and fetches nothing.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [style.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  *.py
  __pycache__/

watch: [fl_lightning, callbacks]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/api/attach_callbacks.py]
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_root_full_path: true
            show_bases: false
            show_source: false
            heading_level: 3

nav:
  - Start: index.md
  - tutorial.md
  - glossary.md
  - Guides:
      - guides/install.md
      - guides/your-data.md
      - guides/lightning.md
      - guides/recipes.md
      - guides/backbones.md
      - guides/metrics.md
      - guides/choosing.md
      - guides/privacy.md
      - guides/writing-a-method.md
      - guides/studies.md
      - guides/reports.md
      - guides/clinical.md
      - guides/export.md
      - guides/faults.md
      - guides/workers.md
      - guides/gpus.md
      - guides/compiling.md
      - guides/slurm.md
  - Reference:
      - reference/configuration.md
      - reference/data.md
      - reference/models.md
      - reference/methods.md
      - reference/ordinalprior.md
      - reference/identity.md
      - reference/run-folder.md
      - reference/wandb.md
      - reference/formats.md
  - Python API:
      - api/index.md
      - api/callbacks.md
      - api/data.md
      - api/errors.md
      - api/hooks.md
      - api/metrics.md
      - api/models.md
  - Results:
      - Overview: results/index.md
      - results/published.md
      - results/finetune.md
      - results/knees.md
      - results/ordinalprior.md
      - results/mechanisms.md
      - results/agreement.md
      - results/speed.md
      - results/gpu.md
  - The project:
      - project/architecture.md
      - project/development.md
      - project/sources.md
