# Needs KEDA. For a secured Kafka, add a TriggerAuthentication.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: stepline-worker}
spec:
  scaleTargetRef: {name: stepline-worker}
  # Never zero: waiting tasks make no lag, and only a worker wakes them.
  minReplicaCount: 2
  maxReplicaCount: 12
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: STEPLINE_KAFKA
        consumerGroup: support
        topic: tickets
        lagThreshold: "500"
        # More workers do not help a partition that an outage holds still.
        excludePersistentLag: "true"
