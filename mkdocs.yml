site_name: triton-knobs
site_description: Typed settings that unmodified Triton obeys, with a safe compile cache and parallel autotuning
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
markdown_extensions:
  - tables
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
extra_css: [style.css]
hooks:
  - scripts/docs_hooks.py
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - tutorial.md
  - Guides:
      - testing.md
      - without-a-gpu.md
      - autotuning.md
      - image.md
      - cache-sharing.md
      - serving.md
      - torch-compile.md
      - slower-or-wrong.md
      - why.md
      - cpu.md
      - own-knobs.md
      - migrating.md
  - Reference:
      - reference.md
      - scopes.md
      - files.md
      - cli.md
      - triton.md
      - cache.md
      - autotuning-reference.md
      - backends.md
      - troubleshooting.md
      - performance.md
      - comparison.md
  - Internals:
      - architecture.md
      - cache-formats.md
