# Set the image and the addresses in an overlay, and create the secret `stepline` with
# STEPLINE_REDIS and whatever else the app reads.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, scaling.yaml, ingest.yaml, console.yaml]
images:
  - {name: stepline, newTag: 0.1.0}
labels:
  - pairs: {app.kubernetes.io/name: stepline}
    includeSelectors: true
configMapGenerator:
  - name: stepline
    literals: ["STEPLINE_KAFKA=kafka:9092"]
patches:
  - path: pod.yaml
    target: {kind: Deployment}
