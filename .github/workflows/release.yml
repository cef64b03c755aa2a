# Publishes a release for a tag such as v0.4.0. docs/development.md says how to set it up.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  release:
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write # cosign signs with this workflow's identity.
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: sigstore/cosign-installer@v4.0.0
      - uses: anchore/sbom-action/download-syft@v0

      - name: Check the tag and the registry
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY to the host of a container registry}"
          version=$(cargo pkgid | sed 's/.*[#@]//')
          [[ $GITHUB_REF_NAME == "v$version" ]] || { echo "Cargo.toml has version $version"; exit 1; }

      - name: Install the toolchain
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --target aarch64-unknown-linux-gnu,aarch64-apple-darwin
          rustup default "$rust"
          cargo install --locked cargo-auditable --version '^0.7'
          sudo apt-get update
          sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross buildah

      - run: cargo test --locked
      - run: cargo package --locked --workspace

      # People run inject and the commands across pods on laptops. There is no C compiler for macOS
      # here, and a check links nothing, so the C in ring is left out.
      - run: cargo check --locked --target aarch64-apple-darwin
        env:
          CC_aarch64_apple_darwin: "true"
          AR_aarch64_apple_darwin: "true"
          RUSTFLAGS: -Dwarnings

      # buildah, helm and cosign all fall back on Docker's logins.
      - name: Log in
        env:
          NAME: ${{ vars.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: docker login "$REGISTRY" --username "$NAME" --password-stdin <<<"$PASSWORD"

      # A registry takes only lower case.
      - run: .ci/release "$REGISTRY/${GITHUB_REPOSITORY,,}"
        env:
          DOWNLOAD_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
      - run: .ci/sign

      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
