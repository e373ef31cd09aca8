# The builder needs cargo and a C compiler. The runtime needs glibc, libgcc and CA certificates.
ARG BUILDER=rust:1.95-bookworm
ARG RUNTIME=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILDER} AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY compiler compiler
COPY src src
RUN cargo build --release --locked --bin kiln && cp target/release/kiln /kiln

FROM ${RUNTIME}
LABEL org.opencontainers.image.title=modelkiln org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /kiln /usr/local/bin/kiln
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/kiln"]
