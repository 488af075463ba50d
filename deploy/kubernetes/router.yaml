apiVersion: apps/v1
kind: Deployment
metadata:
  name: haproxy
spec:
  replicas: 2
  selector:
    matchLabels: {app: turnkeep-router}
  template:
    metadata:
      labels: {app: turnkeep-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 110
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:2.6-bookworm
          args: [haproxy, -f, /etc/haproxy/haproxy.cfg, -f, /etc/haproxy/shards.cfg]
          ports:
            - {name: http, containerPort: 1933}
          readinessProbe:
            httpGet: {path: /haproxy-health, port: http}
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # until the Service has stopped sending it connections
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: haproxy}
              - secret: {name: haproxy-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: turnkeep
spec:
  selector: {app: turnkeep-router}
  ports:
    - {name: http, port: 1933}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: haproxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: turnkeep-router}
