apiVersion: apps/v1
kind: Deployment
metadata:
  name: turno-worker
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: turno, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turno, app.kubernetes.io/component: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "7421" }
    spec:
      automountServiceAccountToken: false
      # Longer than `drain` plus the longest timeout of a write. A worker that is killed sooner may leave in-doubt writes.
      terminationGracePeriodSeconds: 75
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: worker
          image: turno
          args: [worker]
          envFrom: [{ secretRef: { name: turno-worker } }]
          ports: [{ name: http, containerPort: 7421 }]
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 6 }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: config, mountPath: /etc/turno, readOnly: true }]
      volumes: [{ name: config, configMap: { name: turno } }]
