note: >-
  Google's Gemini API, with an API key. Any account's key works there, so code that brings its own
  can send data out.
allow:
  - generativelanguage.googleapis.com
