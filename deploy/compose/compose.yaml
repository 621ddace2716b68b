# The daemon and an engine in separate containers. They share the socket volume and a GPU, and no namespace.
name: weightcache

x-common: &common
  build:
    context: ../..
    dockerfile: deploy/compose/Dockerfile
  user: "1000:1000" # the keeper lets in only its own user, unless it has --allow-uid
  cap_drop: [ALL]
  restart: unless-stopped
  environment:
    WEIGHTCACHE_SOCKET_DIR: /run/weightcache
    WEIGHTCACHE_CACHE_DIR: /run/weightcache/caches
    HF_HUB_CACHE: /hub
    HF_TOKEN: # yours, if it is set
    HOME: /tmp
    USER: engine # torch asks for a name, and the uid has none
    PYTHONUNBUFFERED: "1"
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"] # the same one for both
            capabilities: [gpu]

services:
  daemon:
    <<: *common
    command: [weightcache, serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    volumes:
      - sockets:/run/weightcache
      - hub:/hub
    healthcheck:
      test: [CMD, weightcache, status]
      interval: 5s
      timeout: 10s
      start_period: 1h # for the download. It ends when the keeper is ready

  engine:
    <<: *common
    command: [python3, /app/serve.py, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    volumes:
      - sockets:/run/weightcache
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      daemon:
        condition: service_healthy

volumes:
  sockets:
  hub:
