apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: headrace}
  # A broker whose disk is full is not ready, and consumers must still reach it to drain it.
  publishNotReadyAddresses: true
  ports:
    - {name: resp, port: 7379}
    - {name: http, port: 8080}
    - {name: grpc, port: 50051}
    - {name: metrics, port: 5050}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace
spec:
  replicas: 1 # A second would be another broker, with other queues. See cluster.yaml.
  serviceName: headrace
  selector:
    matchLabels: {app.kubernetes.io/name: headrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would be variables named HEADRACE_*.
      terminationGracePeriodSeconds: 30 # More than the broker's shutdown_timeout.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: broker
          image: headrace
          env:
            - {name: HEADRACE_KEYS_FILE, value: /etc/headrace/keys.yaml}
          ports:
            - {name: resp, containerPort: 7379}
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 5050}
          livenessProbe: # This passes during a recovery, however long that takes.
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/headrace}
            - {name: keys, mountPath: /etc/headrace, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: headrace-keys}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
