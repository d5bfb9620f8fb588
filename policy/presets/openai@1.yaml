note: >-
  OpenAI's model API. Any account's key works there, so code that brings its own can send data out.
allow:
  - api.openai.com
