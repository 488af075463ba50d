apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: turnkeep
spec:
  serviceName: shards
  replicas: 3
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {app: turnkeep-shard}
  template:
    metadata:
      labels: {app: turnkeep-shard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or every start would walk millions of files
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: turnkeep-shard}
      containers:
        - name: turnkeep
          image: turnkeep
          env:
            - name: TURNKEEP_SHARD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            - secretRef: {name: turnkeep}  # TURNKEEP_API_KEY, and the summariser's settings
          ports:
            - {name: http, containerPort: 1933}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOncePod]  # a block volume: the store's locks do not reach across machines
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: shards
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # there is no other pod to prefer
  selector: {app: turnkeep-shard}
  ports:
    - {name: http, port: 1933}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shards
spec:
  podSelector:
    matchLabels: {app: turnkeep-shard}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: http
