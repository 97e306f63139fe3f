apiVersion: apps/v1
kind: Deployment
metadata: {name: stepline-console}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: console}
  template:
    metadata:
      labels: {app.kubernetes.io/component: console}
    spec:
      containers:
        - name: stepline
          image: stepline
          args: [console, app.yaml, --host, 0.0.0.0, --port, "8090"]
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: stepline-console}
spec:
  selector: {app.kubernetes.io/component: console}
  ports:
    - {name: http, port: 80, targetPort: http}
