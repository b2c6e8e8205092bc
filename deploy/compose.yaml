# The complete stack on one machine: docker compose -f deploy/compose.yaml up --build
name: mfi-stream

x-mfi: &mfi
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: on-failure
  depends_on:
    topic:
      condition: service_completed_successfully

services:
  kafka:
    # Before you upgrade this image, see "Clusters" in docs/deployment.md.
    image: &kafka-image apache/kafka:4.2.2
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INNER://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INNER://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INNER:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INNER
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --list
      interval: 15s
      timeout: 30s
      start_period: 60s

  topic:
    image: *kafka-image
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic baskets --partitions 4
    depends_on:
      kafka:
        condition: service_healthy

  worker:
    <<: *mfi
    ports: ["127.0.0.1:9464:9464"]
    mem_limit: 1g
    stop_grace_period: 60s
    environment:
      MFI_BROKERS: kafka:19092
      MFI_WINDOW: 10000
      MFI_MIN_SUPPORT: 5%
      MFI_MIN_CONFIDENCE: 50%
      MFI_TRENDS_TOPIC: trends
      MFI_REMINE_EVERY: 1m

  page:
    <<: *mfi
    command: [serve]
    ports: ["127.0.0.1:8080:8080"]
    mem_limit: 1g
    environment:
      MFI_BROKERS: kafka:19092
      MFI_TRENDS_TOPIC: trends
      MFI_LISTEN: 0.0.0.0:8080
      # The port is published only on loopback, and MFI_HOSTS prevents DNS rebinding.
      MFI_OPEN_TO_ALL: "true"
      MFI_HOSTS: page

  producer:
    <<: *mfi
    entrypoint:
      - sh
      - -ec
      - while sleep 3; do python /sample_baskets.py | mfi send - --format json; done
    volumes: ["./sample_baskets.py:/sample_baskets.py:ro"]
    healthcheck:
      disable: true
    environment:
      MFI_BROKERS: kafka:19092

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    environment:
      # Viewing needs no login, and there is no admin account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mfi-stream.json
