site_name: glueq
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from disk
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
not_in_nav: |
  /src/
  /benchmarks/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]

nav:
  - Home: README.md
  - Start:
      - tutorial.md
      - from-stable-baselines3.md
      - deep_q_rl.md
      - rl-glue.md
  - Environments:
      - environments.md
      - vector-environments.md
      - atari.md
      - atari-100k.md
      - built-in-environments.md
  - Training:
      - training.md
      - resuming.md
      - python.md
      - training-loop.md
      - trackers.md
  - Algorithms:
      - dqn.md
      - ppo-ddpg-tabular.md
      - memory.md
      - demonstrations.md
      - offline.md
      - addons.md
      - parts.md
      - own-agent.md
  - Results:
      - plots-and-videos.md
      - comparing.md
      - serving.md
  - Scaling up:
      - gpu.md
      - sweeps.md
      - hyperparameter-search.md
      - distributed.md
      - processes.md
  - Reference:
      - settings.md
      - api.md
      - formats.md
      - protocol.md
      - performance.md
      - kernels.md
      - architecture.md
      - CHANGELOG.md
