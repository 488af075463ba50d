apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: turnkeep
resources: [namespace.yaml, shards.yaml, router.yaml]
images:
  - name: turnkeep
    newName: registry.example.com/turnkeep
    newTag: 0.1.0
# A change to any of these files restarts HAProxy, one pod at a time.
configMapGenerator:
  - name: haproxy
    files: [haproxy/haproxy.cfg, haproxy/shards.cfg, haproxy/slots.map, haproxy/moved.map]
secretGenerator:
  - name: haproxy-keys
    files: [haproxy/keys.map]
