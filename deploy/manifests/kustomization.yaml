# Apply ../crd.yaml first. It is left out so that `kubectl delete -k` deletes no WeightCache.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - operator.yaml
  # With cert-manager, add this. Without it, run certificate.sh.
  # - cert-manager.yaml
images:
  - name: weightcache-operator
    newName: weightcache-operator
configurations:
  - image-fields.yaml
