apiVersion: apps/v1
kind: Deployment
metadata: {name: stepline-worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9100"}
    spec:
      # worker.drain_seconds, and time to leave the group.
      terminationGracePeriodSeconds: 75
      containers:
        - name: stepline
          image: stepline
          args: [run, app.yaml, --host, 0.0.0.0, --port, "9100"]
          ports:
            - {name: http, containerPort: 9100}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: stepline-worker}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
