# Builds the packages and the image on each architecture, and publishes one digest, tagged with the commit.
# It needs the variables REGISTRY and IMAGE, and the secrets REGISTRY_USER and REGISTRY_TOKEN.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
env:
  TAG: ${{ vars.REGISTRY }}/${{ vars.IMAGE }}:${{ github.sha }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@34e114876b0b11c390a56381ad16ebd13914f8d5 # v4.3.1
      - uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_TOKEN }}
      - name: Build the packages
        run: docker build --target packages --output dist .
      - name: Build the image, and ask it
        run: |
          docker build --tag "$TAG-${{ matrix.architecture }}" .
          docker run --detach --publish 127.0.0.1:8000:8000 "$TAG-${{ matrix.architecture }}" /usr/share/glim/tiny-flash
          curl --retry 30 --retry-all-errors --retry-delay 1 127.0.0.1:8000/v1/completions \
            -d '{"prompt": "2+2=", "temperature": 0}' | grep '"text": *"4"'
      - run: docker push "$TAG-${{ matrix.architecture }}"
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: glim-${{ matrix.architecture }}
          path: dist

  join:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_TOKEN }}
      - run: docker buildx imagetools create --tag "$TAG" "$TAG-amd64" "$TAG-arm64"
