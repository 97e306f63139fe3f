# For one machine: docker compose --file deploy/compose.yaml up
# The console's log has the link with which to log in.
name: stepline

x-stepline: &stepline
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  environment:
    STEPLINE_KAFKA: kafka:9092
    STEPLINE_REDIS: redis://redis:6379
    WEBHOOK_TOKEN: ${WEBHOOK_TOKEN:-only-for-trying-it}
  depends_on:
    tickets: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 10s
      retries: 12

  redis:
    image: redis:8
    command: [redis-server, /etc/redis.conf]
    volumes: ["./redis.conf:/etc/redis.conf:ro", "redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  tickets:
    <<: *stepline
    command: [publish, tickets, tickets.jsonl, --key, ticket, --create]
    restart: on-failure
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    <<: *stepline
    deploy: {replicas: 2}
    stop_grace_period: 75s

  ingest:
    <<: *stepline
    command: [ingest, app.yaml, --host, 0.0.0.0]
    ports: ["127.0.0.1:8080:8080"]

  console:
    <<: *stepline
    command: [console, app.yaml, --host, 0.0.0.0]
    ports: ["127.0.0.1:8090:8090"]

volumes:
  kafka:
  redis:
