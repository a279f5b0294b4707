site_name: rltrain
use_directory_urls: false  # so that site/index.html also works with no server
exclude_docs: "*.py\n__pycache__/"
watch: [trainers, mocks]

theme:
  name: readthedocs
  highlightjs: false  # it would load from the network

nav:
  - Home: index.md
  - Tutorial:
      - install.md
      - Your first agent: tutorial.md
  - How-to:
      - unity.md
      - auto.md
      - runs.md
      - shipping.md
      - recipes.md
      - changing-the-game.md
      - doctor.md
      - explain.md
      - troubleshooting.md
      - dashboard.md
      - measures.md
      - tuning.md
      - scaling.md
      - sharing.md
      - python-envs.md
      - using-a-policy.md
      - callbacks.md
      - unity-for-libraries.md
  - Reference:
      - glossary.md
      - commands.md
      - configuration.md
      - trainers.md
      - networks.md
      - runs-reference.md
      - unity-reference.md
      - python-reference.md
      - plugins.md
      - reference.md
  - Internals:
      - architecture.md
      - nsac.md
      - distributed.md
      - performance.md
      - results.md

# With --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [trainers, mocks]
          options:
            extensions: [docs/field_comments.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            signature_crossrefs: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            show_source: false
