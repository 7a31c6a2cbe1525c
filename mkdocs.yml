site_name: refgen
site_description: Referring expression generation on PyTorch Lightning
site_dir: build/site
use_directory_urls: false  # so that the site opens from the disk, with no server

theme:
  name: material
  font: false  # Fonts would come from the network.
  features: [content.code.copy, navigation.footer]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension  # turns equations into MathML, which needs no script
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - how-to/refcoco.md
      - how-to/own-photos.md
      - how-to/evaluate.md
      - how-to/compare.md
      - how-to/report.md
      - how-to/paper.md
      - how-to/describe.md
      - how-to/annotate.md
      - how-to/vision-language-models.md
      - how-to/pages.md
      - how-to/served.md
      - how-to/listeners.md
      - how-to/cluster.md
      - how-to/sweep.md
      - how-to/reproduce.md
      - how-to/study.md
      - how-to/add-reward.md
      - how-to/add-loss.md
      - how-to/add-strategy.md
      - how-to/add-speaker.md
      - how-to/add-backbone.md
  - Reference:
      - reference/data.md
      - reference/features.md
      - reference/settings.md
      - reference/runs.md
      - reference/speakers.md
      - Methods:
          - reference/methods/index.md
          - reference/methods/mle.md
          - reference/methods/reinforce.md
          - reference/methods/scst.md
          - reference/methods/mrt.md
          - reference/methods/grpo.md
          - reference/methods/dpo.md
          - reference/methods/slr.md
          - reference/methods/scene-listener.md
          - reference/methods/soft-targets.md
          - reference/methods/word-distance.md
      - reference/rewards.md
      - reference/word-vectors.md
      - reference/decoders.md
      - reference/scores.md
      - reference/protocols.md
      - reference/statistics.md
      - reference/tables.md
      - reference/study.md
      - reference/cluster.md
      - reference/stored-formats.md
      - reference/limits.md
      - reference/glossary.md
      - Python API:
          - refgen: reference/api/index.md
          - refgen.results: reference/api/results.md
          - refgen.text: reference/api/text.md
          - refgen.features: reference/api/features.md
          - refgen.models: reference/api/models.md
          - refgen.testing: reference/api/testing.md
          - refgen.listeners: reference/api/listeners.md
          - refgen.rewards: reference/api/rewards.md
          - refgen.decoding: reference/api/decoding.md
          - refgen.losses: reference/api/losses.md
          - refgen.semantics.matrices: reference/api/matrices.md
          - refgen.strategies: reference/api/strategies.md
  - Results:
      - results.md
      - results/sequence-training.md
      - results/semantic-losses.md
      - results/speakers.md
      - results/listeners.md
      - results/shipped.md
      - speed.md
