# docs/getting-started.md says how to run the image.
# This image has OpenSSL's headers and pkg-config, which Kafka's TLS needs.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY benches benches
COPY crates crates
COPY src src
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --user-group --uid 999 binrelay \
    && install -d -o binrelay -g binrelay -m 0700 /var/lib/binrelay
COPY --from=build /usr/local/bin/binrelay /usr/local/bin/
USER 999:999
WORKDIR /var/lib/binrelay
VOLUME /var/lib/binrelay
EXPOSE 3307 11111 11112
ENTRYPOINT ["binrelay"]
CMD ["run", "-c", "/etc/binrelay/binrelay.toml"]
