site_name: hf_bis
strict: true
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]

nav:
  - Start: [index.md, tutorial.md, glossary.md, troubleshooting.md]
  - Make training data: [annotation.md, curation.md, formats.md, hub.md]
  - Train: [training.md, memory.md, uncertainty.md]
  - Use a model: [reranking.md, solving.md, rewards.md, serving.md, answers.md]
  - Compare: [presets.md, paper.md, authors-scripts.md, study.md, benchmarks.md]
  - Reference: [api.md, architecture.md]
