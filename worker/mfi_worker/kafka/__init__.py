"""The Kafka clients. No other package imports confluent_kafka to reach a broker."""
