apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: turnkeep
resources: [namespace.yaml, deployment.yaml]
images:
  - name: turnkeep
    newName: registry.example.com/turnkeep
    newTag: 0.2.0
