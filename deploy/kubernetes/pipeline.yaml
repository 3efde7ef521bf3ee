# Spark runs inside this one pod. For a Spark cluster, add --master to its arguments.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-tables
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-pipeline
spec:
  replicas: 1
  strategy: {type: Recreate} # The broker lets only one run hold a reader.
  selector:
    matchLabels: {app.kubernetes.io/name: headrace-pipeline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace-pipeline}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300 # For the batch in hand. Cutting it short loses nothing.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pipeline
          image: headrace-pipeline
          args: [pipeline, run, /etc/headrace/pipeline.yaml]
          env:
            - {name: HEADRACE_URL, value: "headrace://headrace:7379"}
            - name: HEADRACE_KEY
              valueFrom:
                secretKeyRef: {name: headrace-pipeline-key, key: key}
          resources:
            requests: {cpu: "2", memory: 5Gi} # Java's heap is 3 GiB, and each core has a Python.
            limits: {memory: 5Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tables, mountPath: /var/lib/headrace-pipeline}
            - {name: pipeline, mountPath: /etc/headrace, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tables
          persistentVolumeClaim: {claimName: headrace-tables}
        - name: pipeline
          configMap: {name: headrace-pipeline}
        - name: scratch
          emptyDir: {}
