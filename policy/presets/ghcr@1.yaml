note: >-
  Container images on GitHub, of every account. Code that brings its own token can push data out.
allow:
  - ghcr.io
  - pkg-containers.githubusercontent.com
