site_name: Fluxlet
site_description: Deep learning on JAX with plain-object models, one compiled step and fast CPU kernels
theme:
  name: readthedocs
  highlightjs: true
  navigation_depth: 2

nav:
  - index.md
  - Tasks:
      - from-scratch.md
      - fine-tune-text.md
      - fine-tune-images.md
      - speed.md
      - debugging.md
      - export.md
  - Topics:
      - models.md
      - compiling.md
      - layers.md
      - losses.md
      - data.md
      - images.md
      - training.md
      - metrics.md
      - optimisers.md
      - saving.md
      - checkpoints.md
      - pretrained.md
      - torch-weights.md
      - inference.md
      - generation.md
      - quantization.md
      - inspecting.md
      - devices.md
      - gpu.md
      - scaling.md
      - migrating.md
      - examples.md
  - Inside:
      - performance.md
      - steps.md
      - process.md
      - architecture.md
      - internals/compiler.md
      - internals/rewriting.md
      - internals/kernels.md
      - internals/cpu.md
      - internals/gpu.md
      - internals/training.md
      - internals/serving.md
      - development.md
      - extending.md
  - Reference:
      - reference/fluxlet.md
      - reference/nn.md
      - reference/init.md
      - reference/ops.md
      - reference/losses.md
      - reference/metrics.md
      - reference/optim.md
      - reference/schedules.md
      - reference/data.md
      - reference/images.md
      - reference/callbacks.md
      - reference/distributed.md
      - reference/models.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      use_pygments: false

hooks:
  - scripts/reference_pages.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/fence_examples.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
