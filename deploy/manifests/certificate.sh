#!/bin/sh
# Gives the webhook a certificate, where there is no cert-manager. Run it after applying the manifests.
# It needs openssl and kubectl, and uses kubectl's current context. A second run keeps the certificate.
set -eu

[ $# -eq 0 ] || { echo "certificate.sh takes no arguments. Set KUBECONFIG to choose a cluster." >&2; exit 2; }

name=weightcache-webhook
secret=$name-tls
namespace=$(kubectl get mutatingwebhookconfiguration $name -o 'jsonpath={.webhooks[0].clientConfig.service.namespace}')

existing=$(kubectl -n "$namespace" get secret $secret --ignore-not-found -o name)
if [ -z "$existing" ]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  trap 'exit 1' HUP INT TERM
  # A whole configuration, as the system's own differs between OpenSSL and LibreSSL.
  cat >"$work/openssl.cnf" <<END
[req]
distinguished_name = subject
[subject]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature, keyEncipherment
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
subjectAltName = DNS:$name.$namespace.svc
END
  quietly() { "$@" 2>"$work/log" || { cat "$work/log" >&2; exit 1; }; }
  quietly openssl req -config "$work/openssl.cnf" -x509 -extensions ca -days 3650 -sha256 \
    -newkey rsa:2048 -nodes -subj /CN=weightcache -keyout "$work/ca.key" -out "$work/ca.crt"
  quietly openssl req -config "$work/openssl.cnf" -new \
    -newkey rsa:2048 -nodes -subj /CN=$name -keyout "$work/tls.key" -out "$work/tls.csr"
  quietly openssl x509 -req -in "$work/tls.csr" -extfile "$work/openssl.cnf" -extensions server -days 3650 -sha256 \
    -CA "$work/ca.crt" -CAkey "$work/ca.key" -set_serial 1 -out "$work/tls.crt"
  kubectl -n "$namespace" create secret generic $secret --type=kubernetes.io/tls \
    --from-file="$work/ca.crt" --from-file="$work/tls.crt" --from-file="$work/tls.key"
fi

ca=$(kubectl -n "$namespace" get secret $secret -o 'jsonpath={.data.ca\.crt}')
[ -n "$ca" ] || { echo "The Secret $namespace/$secret has no ca.crt. Delete it, and run this again." >&2; exit 1; }
kubectl patch mutatingwebhookconfiguration $name --type=json \
  --patch="[{\"op\": \"add\", \"path\": \"/webhooks/0/clientConfig/caBundle\", \"value\": \"$ca\"}]"
