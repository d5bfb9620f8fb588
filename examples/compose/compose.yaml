# An agent with a model's key that it cannot read, a database beside it, and a dev server that the
# host can view. Add config.yaml to the daemon's config, and then, in this folder:
#
#   sudo install -D -m 644 -t /etc/outgate/policies policies/*.yaml
#   sudo outgate reload
#   sudo outgate ca | cat /etc/ssl/certs/ca-certificates.crt - > bundle.pem
#   sudo AGENT_IMAGE=my-agent docker compose up
#
# If Docker refuses a service and asks for it, or if the agent's image uses musl, as Alpine does,
# give that service `dns: 192.0.0.1`.
services:
  agent:
    image: ${AGENT_IMAGE:?name the image of your agent}
    networks: [default, backend]
    depends_on: [db]
    ports:
      - "8080:8000" # on 127.0.0.1; the server must listen on 0.0.0.0 in the container
    environment:
      DATABASE_URL: postgres://postgres@db:5432/postgres
      # The gateway puts the key in its place, in requests to the secret's host.
      MODEL_KEY: outgate-MODEL_KEY-placeholder
      # That host is inspected, so clients must trust the gateway's CA.
      SSL_CERT_FILE: /etc/ssl/outgate/bundle.pem
      CURL_CA_BUNDLE: /etc/ssl/outgate/bundle.pem
      REQUESTS_CA_BUNDLE: /etc/ssl/outgate/bundle.pem
      NODE_EXTRA_CA_CERTS: /etc/ssl/outgate/bundle.pem
    volumes:
      - ./bundle.pem:/etc/ssl/outgate/bundle.pem:ro

  db:
    image: postgres:17
    networks: [backend]
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust # only the containers on `backend` can reach it

networks:
  default:
    driver: outgate
    driver_opts:
      policy: compose-agent
      secret: MODEL_KEY
  backend:
    driver: outgate
    internal: true
    driver_opts:
      policy: compose-backend
