apiVersion: apps/v1
kind: Deployment
metadata: {name: stepline-ingest}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: ingest}
  template:
    metadata:
      labels: {app.kubernetes.io/component: ingest}
    spec:
      containers:
        - name: stepline
          image: stepline
          args: [ingest, app.yaml, --host, 0.0.0.0, --port, "8080"]
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: stepline-ingest}
spec:
  selector: {app.kubernetes.io/component: ingest}
  ports:
    - {name: http, port: 80, targetPort: http}
