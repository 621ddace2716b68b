apiVersion: v2
name: weightcache
description: Keeps model weights in GPU memory while LLM engines restart
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
