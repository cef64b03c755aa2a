# Builds for the builder's own architecture; choose another with --platform.
ARG BUILDER=rust:1.95-bookworm
FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN cargo static && \
    install -D "target/$(rustc --print host-tuple)/release/readylatch" /rootfs/usr/local/bin/readylatch

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
USER 65532:65532
EXPOSE 7311
ENTRYPOINT ["/usr/local/bin/readylatch"]
CMD ["serve"]
