site_name: modularl_td3
site_description: TD3 and its relatives as TorchRL components
use_directory_urls: false  # so that the pages also open from a folder
hooks: [docgen/site.py]
watch: [README.md, examples]

theme:
  name: material
  font: false  # web fonts would be fetched from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search:
      separator: '[\s\-.,:()\[\]]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - recipes.md
      - tuning.md
      - troubleshooting.md
      - sweeps.md
      - comparing.md
      - export.md
      - offline.md
      - plant.md
      - robots.md
      - warm-start.md
      - goals.md
      - cameras.md
      - gpu.md
      - distributed.md
  - Building your own:
      - composing.md
      - variants.md
      - own-recipe.md
  - Coming from:
      - from-torchrl.md
      - from-sb3.md
      - modularl-migration.md
  - Reference:
      - reference/commands.md
      - settings.md
      - reference/settings.md
      - runs.md
      - environments.md
      - loss.md
      - networks.md
      - replay.md
      - logged-data.md
      - compilation.md
      - Python API:
          - Overview: api.md
          - reference/names.md
          - reference/training.md
          - reference/policies.md
          - reference/losses.md
          - reference/learners.md
          - reference/networks.md
          - reference/exploration.md
          - reference/replay.md
          - reference/environments.md
          - reference/recipes.md
  - The project:
      - benchmarks.md
      - contributing.md
