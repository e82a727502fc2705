apiVersion: v1
kind: Service
metadata:
  name: turno
spec:
  selector: { app.kubernetes.io/name: turno, app.kubernetes.io/component: dispatcher }
  ports: [{ name: http, port: 7420 }]
---
# Stateful only for archives and for the high-water mark that detects a store rollback. Either pod may be killed at any time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: turno-dispatcher
spec:
  replicas: 2
  serviceName: turno
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: turno, app.kubernetes.io/component: dispatcher }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turno, app.kubernetes.io/component: dispatcher }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, fsGroup: 65532, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: dispatcher
          image: turno
          args: [dispatcher]
          envFrom: [{ secretRef: { name: turno-dispatcher } }]
          ports: [{ name: http, containerPort: 7420 }]
          livenessProbe: { httpGet: { path: /healthz, port: http } }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 6 }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: config, mountPath: /etc/turno, readOnly: true }
            - { name: audit-key, mountPath: /run/secrets, readOnly: true }
            - { name: data, mountPath: /var/lib/turno }
            - { name: uploads, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: turno } }
        - { name: audit-key, secret: { secretName: turno-dispatcher, items: [{ key: AUDIT_KEY, path: audit-key }] } }
        - { name: uploads, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }
