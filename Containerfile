# The image of deploy/kubernetes. From the top of the repository:
#
#     podman build -t outgate:0.1.0 -f Containerfile .

ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates clang linux-libc-dev
WORKDIR /src
COPY . .
# Static, since the node's runtime runs a copy as a CNI plugin, whatever C library the node has.
# Unless told otherwise, a static `getrandom` reads /dev/urandom, which the confined worker may not.
ENV RUSTFLAGS='--cfg getrandom_backend="linux_getrandom"'
RUN cargo rustc --locked --release --bin outgate -- -C target-feature=+crt-static

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/outgate /usr/local/bin/
ENV PATH=/usr/local/bin:/usr/bin:/bin
ENTRYPOINT ["outgate"]
CMD ["daemon"]
