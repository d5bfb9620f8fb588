note: >-
  OpenAI's responses, chat completions and embeddings with only the tools that the client runs: no web
  search, MCP servers, containers, stored prompts, WebSockets, or media by URL. Any account's key works
  there.
allow:
  - host: api.openai.com
    http:
      - methods: [POST]
        path: /v1/responses
        json: &responses
          /model: {not: "*search*"}
          /tools/*/type: &tools
            only:
              [function, custom, namespace, tool_search, local_shell, shell, apply_patch, computer*]
          /tools/*/environment/type: {only: local}
          /input/*/tools/*/type: *tools
          /input/*/tools/*/environment/type: {only: local}
          /input/**/image_url: &inline {only: "data:*"}
          /input/**/audio_url: *inline
          /input/**/video_url: *inline
          /input/**/file_url: *inline
          /prompt: {not: "*"}
      - {methods: [POST], path: /v1/responses/**, json: *responses}
      - {methods: [GET, DELETE], path: /v1/responses/resp_**}
      - methods: [POST]
        path: /v1/chat/completions
        json:
          /model: {not: "*search*"}
          /tools/*/type: {only: [function, custom]}
          /messages/**/url: *inline
          /web_search_options: {not: "*"}
      - {methods: [POST], path: /v1/embeddings}
      - {methods: [GET], path: /v1/models}
      - {methods: [GET], path: /v1/models/*}
