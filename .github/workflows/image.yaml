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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: make image
      - run: docker run --rm weightcache-operator:dev --help
      - name: Push
        if: github.ref_type == 'tag' && vars.IMAGE_PREFIX != ''
        env:
          PREFIX: ${{ vars.IMAGE_PREFIX }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image="${PREFIX%/}/weightcache-operator:${GITHUB_REF_NAME#v}"
          docker login "${PREFIX%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          docker tag weightcache-operator:dev "$image"
          docker push "$image"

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
