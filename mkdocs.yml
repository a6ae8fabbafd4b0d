site_name: ac_compile
site_dir: build/manual
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - How to:
      - how-to/trainers.md
      - how-to/several-gpus.md
      - how-to/long-context.md
      - how-to/gradients-in-the-loss.md
      - how-to/will-it-fit.md
      - how-to/eager.md
      - how-to/testing.md
      - how-to/migrating.md
  - troubleshooting.md
  - reference.md
  - guarantees.md
  - gpu.md
  - benchmarks.md
  - internals.md
  - changelog.md
