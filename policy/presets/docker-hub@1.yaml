note: >-
  Container images on Docker Hub, of every account. Pushes use the same host as pulls, so code that
  brings its own token can send data out.
allow:
  - registry-1.docker.io
  - auth.docker.io
  - production.cloudflare.docker.com
  - production.cloudfront.docker.com
  - docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com
