# Builds for the builder's own architecture; choose another with --platform.
ARG BUILDER=rust:1.95-bookworm
FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# The entrypoint is copied into each pod, so it is built without the tooling for clusters.
RUN built="target/$(rustc --print host-tuple)/release/readylatch" && \
    cargo static && install -D "$built" /rootfs/usr/local/bin/kubectl-readylatch && \
    cargo static --no-default-features && install "$built" /rootfs/usr/local/bin/readylatch

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
USER 65532:65532
EXPOSE 7311
ENTRYPOINT ["/usr/local/bin/readylatch"]
CMD ["serve"]
