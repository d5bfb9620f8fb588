note: >-
  Google's Gemini API with only the tools that the client runs: no search, URL context, MCP servers,
  code execution, caches, WebSockets, or files by URI. Any account's key works there.
allow:
  - host: generativelanguage.googleapis.com
    http:
      - methods: [POST]
        path: /v1*/models/*:generateContent
        json: &conditions
          /tools/*/codeExecution: &absent {not: "*"}
          /tools/*/enterpriseWebSearch: *absent
          /tools/*/exaAiSearch: *absent
          /tools/*/fileSearch: *absent
          /tools/*/googleMaps: *absent
          /tools/*/googleSearch: *absent
          /tools/*/googleSearchRetrieval: *absent
          /tools/*/mcpServers: *absent
          /tools/*/parallelAiSearch: *absent
          /tools/*/retrieval: *absent
          /tools/*/urlContext: *absent
          /cachedContent: *absent
          /**/fileData/fileUri: *absent
      - {methods: [POST], path: "/v1*/models/*:streamGenerateContent", json: *conditions}
      - {methods: [POST], path: "/v1*/models/*:countTokens", json: *conditions}
      - {methods: [POST], path: "/v1*/models/*:embedContent", json: *conditions}
      - {methods: [POST], path: "/v1*/models/*:batchEmbedContents", json: *conditions}
      - {methods: [GET], path: /v1*/models}
      - {methods: [GET], path: /v1*/models/*}
