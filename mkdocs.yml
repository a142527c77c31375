site_name: jaxsmooth
site_description: Nonparametric regression with linear smoothers, in JAX
strict: true
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
validation:
  anchors: warn
nav:
  - index.md
  - data.md
  - formulas.md
  - Families: families.md
  - quantiles.md
  - Shapes: shapes.md
  - plots.md
  - Choosing: choosing.md
  - uncertainty.md
  - errors.md
  - several-penalties.md
  - local.md
  - jax.md
  - scaling.md
  - Performance: performance.md
  - moving.md
  - extending.md
  - contributing.md
  - troubleshooting.md
  - api.md
