site_name: archiver
site_description: "Pickle for big things: exact, crash-proof, safe to open, and fast"
site_dir: build/site
strict: true
watch: [archiver]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # Split at dots and brackets too, so that `load_into` finds `archiver.load_into(...)`.
      separator: '[\s\-.,:;=()\[\]{}"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The build reads the source, and imports none of it.
            docstring_section_style: list
            filters: ["!^_", "^__(getitem|contains|iter|len)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/migrating.md
      - guides/untrusted-files.md
      - guides/shipping.md
      - guides/larger-than-memory.md
      - guides/training-loop.md
      - guides/huggingface.md
      - guides/lightning.md
      - guides/many-ranks.md
      - guides/jax.md
  - Reference:
      - The basics:
          - usage.md
          - selecting.md
          - objects.md
          - pickle.md
          - folders.md
      - Storage:
          - storage.md
          - s3.md
          - other-storage.md
          - storage-failures.md
      - Trust and keys:
          - placeholders.md
          - profiles.md
          - signing.md
          - encryption.md
      - Arrays and frames:
          - arrays.md
          - jax.md
          - frames.md
          - scanning.md
          - lazy.md
          - xarray.md
      - Checkpoints:
          - checkpoints.md
          - ranks.md
          - trainers.md
      - Training data:
          - training.md
          - batches.md
          - shuffling.md
      - Tables and federation:
          - tables.md
          - table-storage.md
          - federation.md
      - Python API:
          - api/functions.md
          - api/archive.md
          - api/values.md
          - api/checkpoints.md
          - api/frameworks.md
          - api/tables.md
          - api/training.md
          - api/federation.md
          - api/foreign.md
          - api/xds.md
          - api/errors.md
      - Commands:
          - cli.md
          - inspecting.md
          - managing.md
          - importing.md
          - exporting.md
          - cli-json.md
      - errors.md
      - limits.md
      - format.md
      - graphlab.md
  - Explanation:
      - architecture.md
      - test-servers.md
      - security.md
      - Performance:
          - performance.md
          - performance/tensors.md
          - performance/arrays.md
          - performance/checkpoints.md
          - performance/cli.md
          - performance/encryption.md
          - performance/federation.md
          - performance/folders.md
          - performance/frames.md
          - performance/graphlab.md
          - performance/growth.md
          - performance/huggingface.md
          - performance/jax.md
          - performance/profiles.md
          - performance/storage.md
          - performance/tables.md
          - performance/training.md
          - performance/xarray.md
