# Replicas keep nothing of their own: any of them serves any request, from the database that TURNKEEP_DATA names.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnkeep
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: turnkeep}
  template:
    metadata:
      labels: {app: turnkeep}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: turnkeep}
      containers:
        - name: turnkeep
          image: turnkeep
          env:
            # Named on its own, so that a pod without it does not start, rather than keep a store of its own.
            - name: TURNKEEP_DATA
              valueFrom:
                secretKeyRef: {name: turnkeep, key: TURNKEEP_DATA}
          envFrom:
            - secretRef: {name: turnkeep}  # TURNKEEP_API_KEY, and the summariser's settings
          ports:
            - {name: http, containerPort: 1933}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:  # it leaves the database alone, whose outage no restart would mend
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
          lifecycle:
            preStop:  # it goes on serving until the Service has stopped sending it requests
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: turnkeep
spec:
  selector: {app: turnkeep}
  ports:
    - {name: http, port: 1933, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnkeep
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: turnkeep}
