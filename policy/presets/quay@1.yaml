note: >-
  Container images on Quay, of every account. Code that brings its own token can push data out.
allow:
  - quay.io
  - cdn.quay.io
  - cdn01.quay.io
  - cdn02.quay.io
  - cdn03.quay.io
  - quayio-production-s3.s3.amazonaws.com
