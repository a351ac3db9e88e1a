root: README
subtrees:
  - caption: Start
    entries:
      - file: docs/building
      - file: docs/choosing
      - file: docs/migrating
      - file: docs/examples
  - caption: Guide
    entries:
      - file: docs/search
      - file: docs/training
      - file: docs/points
      - file: docs/indexes
      - file: docs/large-indexes
      - file: docs/graphs
      - file: docs/umap
      - file: docs/umap-training
      - file: docs/scale
      - file: docs/export
      - file: docs/cpp
  - caption: Look up
    entries:
      - file: docs/reference
      - file: docs/contract
      - file: docs/benchmarks
      - file: CHANGELOG
  - caption: Contribute
    entries:
      - file: docs/development
      - file: docs/architecture
        entries:
          - file: docs/recall
          - glob: docs/methods/*
      - file: docs/extending
