# Pushes only for a version tag, and only where the repository has the variable IMAGE_PREFIX.
name: image

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  operator:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PLATFORMS: linux/amd64,linux/arm64
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Each architecture builds, and its programs and the engines' packages load
        run: |
          for platform in ${PLATFORMS//,/ }; do
            make image BUILD='docker buildx build' ARGS="--platform=$platform --load"
            docker run --rm --platform="$platform" weightcache-operator:dev --help
            docker run --rm --platform="$platform" --entrypoint=python3 --interactive weightcache-operator:dev \
              -S - < deploy/image/check.py
          done
      - name: Push
        if: github.ref_type == 'tag' && vars.IMAGE_PREFIX != ''
        env:
          PREFIX: ${{ vars.IMAGE_PREFIX }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image="${PREFIX%/}/weightcache-operator:${GITHUB_REF_NAME#v}"
          docker login "${PREFIX%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          make image BUILD='docker buildx build' IMAGE="$image" ARGS="--platform=$PLATFORMS --push"

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      COMPOSE_FILE: deploy/compose/compose.yaml:deploy/compose/no-gpu.yaml
    steps:
      - uses: actions/checkout@v5
      - run: docker compose up --build --detach
      - name: The engine answers from shared weights
        shell: bash
        run: |
          curl --fail --retry 60 --retry-delay 2 --retry-all-errors --output answer.json http://127.0.0.1:8000/generate
          jq --exit-status '.weights > 0 and .shared_weights == .weights' answer.json
      - if: failure()
        run: docker compose logs
