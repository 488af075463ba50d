apiVersion: v1
kind: Namespace
metadata:
  name: turnkeep
  labels:
    pod-security.kubernetes.io/enforce: restricted
