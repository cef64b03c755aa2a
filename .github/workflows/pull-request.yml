# The checks that need neither root nor a cluster. .ci/run has the rest.
name: pull request
on: pull_request
permissions:
  contents: read

jobs:
  quick-checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install the toolchain
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --component rustfmt,clippy
          rustup default "$rust"

      - run: cargo fmt --all --check
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo clippy --locked --test system --test cluster -- -D warnings
      - run: cargo clippy --locked --package readylatch --no-default-features -- -D warnings
      - run: cargo test --locked
