note: >-
  Anthropic's Messages API with only the tools that the client runs: no web search or fetch, MCP
  servers, containers, batches, files, or images and documents by URL. Any account's key works there.
allow:
  - host: api.anthropic.com
    http:
      - methods: [POST]
        path: /v1/messages
        json: &conditions
          /tools/*/type: &tools
            only: [custom, bash_*, browser_toolset_*, text_editor_*, computer_*, memory_*, tool_search_*]
          /messages/*/content/*/tool/definition/type: *tools
          /messages/*/content/*/source/**/type: {not: url}
          /messages/*/content/*/content/**/source/type: {not: url}
          /mcp_servers: {not: "*"}
          /container: {not: "*"}
      - {methods: [POST], path: /v1/messages/count_tokens, json: *conditions}
      - {methods: [GET], path: /v1/models}
      - {methods: [GET], path: /v1/models/*}
