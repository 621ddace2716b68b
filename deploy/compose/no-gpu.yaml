# Goes after compose.yaml on a machine with no GPU. The weights then stay in host memory.
services:
  daemon:
    deploy: !reset null
  engine:
    deploy: !reset null
