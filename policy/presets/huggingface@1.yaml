note: >-
  Models and data sets on the Hugging Face Hub, of every account. The Hub and its cas-server hosts
  take uploads, so code that brings its own token can send data out.
allow:
  - huggingface.co
  - cas-server.xethub.hf.co
  - cas-server.xethub-eu.hf.co
  - transfer.xethub.hf.co
  - transfer.xethub-eu.hf.co
  - us.aws.cdn.hf.co
  - us.gcp.cdn.hf.co
  - cdn-lfs-us-1.hf.co
  - cdn-lfs-eu-1.hf.co
