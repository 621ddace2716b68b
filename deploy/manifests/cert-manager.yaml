# Written by `make generate`. Do not edit.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  dnsNames:
  - weightcache-webhook.weightcache-system.svc
  usages:
  - digital signature
  - key encipherment
  - server auth
  privateKey:
    rotationPolicy: Always
  secretName: weightcache-webhook-tls
  issuerRef:
    kind: Issuer
    name: weightcache-webhook-ca
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: weightcache-webhook-ca
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  isCA: true
  commonName: weightcache
  duration: 87600h0m0s
  privateKey:
    rotationPolicy: Never
  secretName: weightcache-webhook-ca
  issuerRef:
    kind: Issuer
    name: weightcache-webhook-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: weightcache-webhook-ca
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  ca:
    secretName: weightcache-webhook-ca
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: weightcache-webhook-self-signed
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  selfSigned: {}
