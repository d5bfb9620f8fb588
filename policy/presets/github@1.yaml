note: >-
  Git over HTTPS, the API, LFS, raw files, archives and release downloads. It reaches every
  account's content, and code that brings its own token can push data out.
allow:
  - github.com
  - api.github.com
  - lfs.github.com
  - github-cloud.githubusercontent.com
  - github-cloud.s3.amazonaws.com
  - raw.githubusercontent.com
  - codeload.github.com
  - release-assets.githubusercontent.com
  - objects.githubusercontent.com
  - github-releases.githubusercontent.com
