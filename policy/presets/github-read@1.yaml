note: >-
  GitHub without writes: clones, fetches, LFS downloads, the REST API's GET and GraphQL queries. It
  reaches every account's content. Its hosts are inspected.
allow:
  - host: github.com
    git: [{repo: "**"}]
    http:
      - &reads {methods: [GET, HEAD]}
      - {methods: [POST], path: /*/*/info/lfs/objects/batch, json: &download {/operation: download}}
  - host: api.github.com
    http: [*reads]
    graphql: [{path: /graphql, query: "*"}]
  - host: lfs.github.com
    http: [*reads, {methods: [POST], path: /*/*/objects/batch, json: *download}]
  - {host: github-cloud.githubusercontent.com, http: [*reads]}
  - {host: github-cloud.s3.amazonaws.com, http: [*reads]}
  - {host: raw.githubusercontent.com, http: [*reads]}
  - {host: codeload.github.com, http: [*reads]}
  - {host: release-assets.githubusercontent.com, http: [*reads]}
  - {host: objects.githubusercontent.com, http: [*reads]}
  - {host: github-releases.githubusercontent.com, http: [*reads]}
