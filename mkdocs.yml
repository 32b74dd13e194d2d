site_name: triton-knobs
site_description: Typed settings, a safe compile cache and a backend builder for unmodified Triton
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
  - image.md
  - metrics.md
  - slower-or-wrong.md
  - Settings:
      - scopes.md
      - triton.md
      - files.md
      - cli.md
      - testing.md
      - own-knobs.md
      - migrating.md
  - Cache:
      - cache.md
      - cache-sharing.md
      - torch-compile.md
      - why.md
      - warming.md
      - serving.md
      - autotuning.md
  - Backends:
      - cpu.md
      - backends.md
      - probes.md
  - Look up:
      - reference.md
      - troubleshooting.md
      - cache-formats.md
      - performance.md
      - comparison.md
      - architecture.md
